# kernelmill_add_library(<name> SOURCE <spec.toml or model.onnx> [TARGETS <target>...]
#                        [OPTIONS <argument of `kernelmill generate`>...] [DEPENDS <file>...])
#
# Adds the static library <name>. Its file list depends on SOURCE, so it is generated at configure
# time, and a change to SOURCE makes the build reconfigure.
include_guard(GLOBAL)

function(kernelmill_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SOURCE" "TARGETS;OPTIONS;DEPENDS")
  if(NOT DEFINED arg_SOURCE OR DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: kernelmill_add_library(<name> SOURCE <file> [TARGETS ...] "
                        "[OPTIONS ...] [DEPENDS ...])")
  endif()
  if(CMAKE_CROSSCOMPILING AND NOT arg_TARGETS)
    message(FATAL_ERROR "kernelmill_add_library(${name}): a cross build needs TARGETS")
  endif()
  # In an installed package, this directory is
  # <prefix>/lib/python3.x/site-packages/kernelmill/runtime/cmake.
  find_program(KERNELMILL_EXECUTABLE kernelmill REQUIRED NO_CMAKE_FIND_ROOT_PATH
    HINTS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../../../../../bin")

  get_filename_component(source "${arg_SOURCE}" ABSOLUTE)
  set(output_directory "${CMAKE_CURRENT_BINARY_DIR}/kernelmill/${name}")
  set(command "${KERNELMILL_EXECUTABLE}" generate "${source}" -o "${output_directory}"
    --name "${name}")
  foreach(target IN LISTS arg_TARGETS)
    list(APPEND command --target "${target}")
  endforeach()
  list(APPEND command ${arg_OPTIONS})

  # A tuning record and a model's external data have the same directory and stem as SOURCE.
  string(REGEX REPLACE "\\.[^./]*$" "" stem "${source}")
  string(REGEX REPLACE "([][*?])" "[\\1]" stem "${stem}")
  file(GLOB inputs LIST_DIRECTORIES false CONFIGURE_DEPENDS
    "${stem}.*toml" "${stem}.*json" "${stem}.*data")
  list(APPEND inputs "${source}" "${KERNELMILL_EXECUTABLE}")
  foreach(file IN LISTS arg_DEPENDS)
    get_filename_component(file "${file}" ABSOLUTE)
    list(APPEND inputs "${file}")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${inputs})

  # Generating a large model is slow, so it is skipped if the inputs are unchanged. The executable's
  # timestamp changes when kernelmill is upgraded.
  file(TIMESTAMP "${KERNELMILL_EXECUTABLE}" cache_key)
  string(APPEND cache_key "${command}")
  foreach(file IN LISTS inputs)
    if(NOT EXISTS "${file}")
      message(FATAL_ERROR "kernelmill_add_library(${name}): ${file} does not exist")
    endif()
    file(SHA256 "${file}" hash)
    string(APPEND cache_key "${hash}")
  endforeach()
  string(SHA256 cache_key "${cache_key}")
  if(NOT cache_key STREQUAL "${KERNELMILL_STATE_${name}}"
     OR NOT EXISTS "${output_directory}/CMakeLists.txt")
    message(STATUS "Generating ${name} from ${arg_SOURCE}")
    unset(KERNELMILL_STATE_${name} CACHE)
    execute_process(COMMAND ${command} RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
    if(NOT status EQUAL 0)
      message(FATAL_ERROR "kernelmill_add_library(${name}) failed (${status}):\n${errors}")
    endif()
    set(KERNELMILL_STATE_${name} "${cache_key}" CACHE INTERNAL "")
  endif()

  add_subdirectory("${output_directory}" "${output_directory}-build")
  # The generator converts <name> to a C identifier. Keep the requested name as an alias.
  if(NOT TARGET "${name}")
    get_directory_property(generated_target DIRECTORY "${output_directory}" BUILDSYSTEM_TARGETS)
    add_library("${name}" ALIAS ${generated_target})
  endif()
endfunction()
