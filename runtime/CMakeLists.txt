cmake_minimum_required(VERSION 3.18)
project(kernelmill_runtime LANGUAGES C)

option(KERNELMILL_MESSAGES "Write an error message for each failed call" ON)

add_library(kernelmill_runtime STATIC
  src/cpu.c src/diagnose.c src/message.c src/plan.c src/run.c src/signatures.c src/strides.c
  src/suggest.c src/weights.c)
add_library(kernelmill::runtime ALIAS kernelmill_runtime)
if(NOT KERNELMILL_MESSAGES)
  target_compile_definitions(kernelmill_runtime PRIVATE KM_NO_MESSAGES)
endif()

file(STRINGS include/kernelmill/kernelmill.h abi_version REGEX "^#define KM_ABI_VERSION")
string(REGEX MATCH "[0-9]+" abi_version "${abi_version}")
set_target_properties(kernelmill_runtime PROPERTIES
  EXPORT_NAME runtime
  KERNELMILL_ABI_VERSION ${abi_version}
  EXPORT_PROPERTIES KERNELMILL_ABI_VERSION)

set(link_flags -lm)
set(optimization_flag -Os) # in firmware, code size matters more than planning time
if(UNIX)
  target_sources(kernelmill_runtime PRIVATE src/pool.c)
  list(APPEND link_flags -pthread)
  set(optimization_flag -O2)
endif()
if(CMAKE_C_COMPILER_ID MATCHES "^(GNU|Clang)$" AND NOT APPLE)
  list(APPEND link_flags -Wl,--gc-sections)
endif()
target_link_libraries(kernelmill_runtime PUBLIC ${link_flags})

include(cmake/library.cmake)
kernelmill_set_up_library(kernelmill_runtime kernelmill:: ${optimization_flag})
