# Tells `kernelmill verify` and `bench` which emulator runs the toolchain's executables.
file(WRITE "${CMAKE_BINARY_DIR}/emulator.txt" "${CMAKE_CROSSCOMPILING_EMULATOR}")
