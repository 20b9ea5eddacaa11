cmake_minimum_required(VERSION 3.18)
project(generated LANGUAGES C)

add_subdirectory(../runtime runtime)
add_subdirectory(operators)
