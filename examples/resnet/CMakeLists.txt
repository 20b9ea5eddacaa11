cmake_minimum_required(VERSION 3.20)
project(classify C)

set(GENERATED "" CACHE PATH "The output directory of `kernelmill generate resnet.onnx`")
add_subdirectory("${GENERATED}" resnet)

add_executable(classify main.c)
target_link_libraries(classify PRIVATE resnet)
