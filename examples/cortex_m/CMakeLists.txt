# A CNN on an emulated Cortex-M. From the repository root, with kernelmill on the PATH:
#
#   cmake -S examples/cortex_m -B build/cortex_m -Dkernelmill_DIR="$(kernelmill --cmake-dir)" \
#       -DCMAKE_TOOLCHAIN_FILE="$PWD/runtime/toolchains/cortex-m4.cmake" -DCORE=cortex-m4
#   cmake --build build/cortex_m --target run
cmake_minimum_required(VERSION 3.18)
project(firmware C)

set(CORE cortex-m4 CACHE STRING "The target that the toolchain file compiles for")
set(KERNELMILL_MESSAGES OFF CACHE BOOL "")

find_package(kernelmill REQUIRED)
kernelmill_add_library(shapes SOURCE shapes.onnx TARGETS ${CORE} OPTIONS --ram-budget 12K)

add_executable(firmware main.c)
target_link_libraries(firmware PRIVATE shapes)

add_custom_target(run COMMAND firmware VERBATIM)
