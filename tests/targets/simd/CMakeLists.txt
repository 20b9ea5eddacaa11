cmake_minimum_required(VERSION 3.20)
project(conformance C)

add_executable(conformance conformance.c)
set_target_properties(conformance PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
target_include_directories(conformance PRIVATE "${INCLUDE}")
target_compile_definitions(conformance PRIVATE "KM_HEADER=\"kernelmill/simd/${HEADER}\"")
target_compile_options(conformance PRIVATE -O2 -Wall -Wextra -Wpedantic -Werror ${FLAGS})
target_link_libraries(conformance PRIVATE m)
