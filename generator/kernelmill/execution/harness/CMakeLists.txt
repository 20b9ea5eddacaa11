# The program behind `kernelmill verify` and `bench`, around the generated library LIBRARY_NAME.
cmake_minimum_required(VERSION 3.20)
project(harness C)

add_subdirectory(library)
add_executable(harness harness.c counters.c)
target_compile_definitions(harness PRIVATE "LIBRARY=${LIBRARY_NAME}_library" "HOSTED=${HOSTED}")
target_link_libraries(harness PRIVATE ${LIBRARY_NAME})
set_target_properties(harness PROPERTIES SUFFIX "")
