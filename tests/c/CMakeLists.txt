# tests/runtime/test_c_suites.py generates the libraries into LIBRARIES, builds this and runs it.
cmake_minimum_required(VERSION 3.18)
project(kernelmill_tests LANGUAGES C)

add_compile_options(-g1 -Wall -Wextra -Werror)
add_compile_definitions("WEIGHT_FILE=\"${LIBRARIES}/mapped/weights/mapped.weights\"")
find_package(PkgConfig REQUIRED)
pkg_check_modules(check REQUIRED IMPORTED_TARGET check)

file(GLOB libraries RELATIVE "${LIBRARIES}" "${LIBRARIES}/*")
foreach(library IN LISTS libraries)
  add_subdirectory("${LIBRARIES}/${library}" ${library} EXCLUDE_FROM_ALL)
endforeach()

add_library(calls STATIC calls.c)
target_link_libraries(calls PUBLIC kernelmill::runtime)

function(add_suite name source)
  add_executable(${name} ${source} main.c)
  target_link_libraries(${name} PRIVATE ${ARGN} calls PkgConfig::check)
endfunction()

add_suite(check_plan check_plan.c fixture)
add_suite(check_run check_run.c fixture)
add_suite(check_models check_models.c arrays linked mapped)
add_suite(check_float_mode check_float_mode.c)
add_suite(check_pool check_pool.c fixture)
foreach(library IN ITEMS operators fixture arrays)
  add_suite(check_kernels_${library} check_kernels.c ${library})
  target_compile_definitions(check_kernels_${library} PRIVATE LIBRARY=${library}_library)
endforeach()

if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
  # The fuzzers explore the runtime's branches. No branch of a kernel depends on a descriptor.
  foreach(library IN LISTS libraries)
    target_compile_options(${library} PRIVATE -fno-sanitize=fuzzer-no-link)
  endforeach()
  foreach(fuzzer IN ITEMS fuzz_descriptors fuzz_weights)
    add_executable(${fuzzer} ${fuzzer}.c)
    target_link_libraries(${fuzzer} PRIVATE operators mapped calls -fsanitize=fuzzer)
  endforeach()
endif()
