# emx-onnx-cgen's C with our optimisation level, and with GCC's default of fusing multiply-adds.
cmake_minimum_required(VERSION 3.18)
project(peer C)

add_executable(peer main.c "${MODEL}" "${COUNTERS}/counters.c")
target_include_directories(peer PRIVATE "${COUNTERS}")
target_compile_definitions(peer PRIVATE PAINTED_BYTES=0x100000)
target_compile_options(peer PRIVATE -O2 ${FLAGS})
target_link_libraries(peer PRIVATE m)
