# Settings common to the Cortex-M toolchain files. Each sets KM_CPU_FLAGS, a QEMU board and its
# memory map. Programs access the host's files and terminal through semihosting.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_SYSTEM_PROCESSOR arm)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_C_FLAGS_INIT "${KM_CPU_FLAGS} -mfloat-abi=hard --specs=picolibc.specs")
set(CMAKE_ASM_FLAGS_INIT "${KM_CPU_FLAGS} -mfloat-abi=hard")

string(JOIN " " CMAKE_EXE_LINKER_FLAGS_INIT
  --oslib=semihost --crt0=semihost
  -Wl,--defsym=__flash=${KM_FLASH},--defsym=__flash_size=${KM_FLASH_BYTES}
  -Wl,--defsym=__ram=${KM_RAM},--defsym=__ram_size=${KM_RAM_BYTES}
  -Wl,--defsym=__stack_size=0x10000)

# With -icount the clock advances by one nanosecond for each instruction.
set(CMAKE_CROSSCOMPILING_EMULATOR
  qemu-system-arm -M ${KM_BOARD} -display none -serial none -monitor none -nic none
  -semihosting -icount shift=0 -kernel)
