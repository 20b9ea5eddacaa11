# Settings common to the runtime and every generated library: compiler flags, and the files for
# `cmake --install`, `find_package` and pkg-config.
function(kernelmill_set_up_library name namespace optimization_flag)
  include(GNUInstallDirs)
  target_include_directories(${name} PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
    "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  set_target_properties(${name} PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF UNITY_BUILD OFF)
  if(UNIX)
    set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  endif()
  # These come after the project's flags, so that no build type makes the kernels slow or inexact.
  if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
    target_compile_options(${name} PRIVATE
      $<$<C_COMPILER_ID:Clang>:-ffp-contract=on> # the default; Clang warns if it is omitted
      ${optimization_flag} -fno-fast-math -ffunction-sections -fdata-sections)
  endif()

  get_target_property(abi_version kernelmill::runtime KERNELMILL_ABI_VERSION)
  if(name STREQUAL "kernelmill_runtime")
    get_target_property(link_flags ${name} INTERFACE_LINK_LIBRARIES)
    list(JOIN link_flags " " link_flags)
    set(requires "")
    set(find_runtime "")
  else()
    set(link_flags "")
    set(requires "kernelmill_runtime = ${abi_version}")
    set(find_runtime "include(CMakeFindDependencyMacro)
find_dependency(kernelmill_runtime ${abi_version} EXACT HINTS \"\${CMAKE_CURRENT_LIST_DIR}/../kernelmill_runtime\")")
  endif()

  set(package "${CMAKE_CURRENT_BINARY_DIR}/package/${name}")
  file(CONFIGURE OUTPUT "${package}-config.cmake" @ONLY CONTENT [[
@find_runtime@
include("${CMAKE_CURRENT_LIST_DIR}/@name@-targets.cmake")
]])
  include(CMakePackageConfigHelpers)
  write_basic_package_version_file("${package}-config-version.cmake"
    VERSION ${abi_version} COMPATIBILITY SameMajorVersion)
  # Paths are relative to the .pc file, so that the prefix may be chosen at install time or moved.
  file(RELATIVE_PATH relative_include_directory
    "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
  file(CONFIGURE OUTPUT "${package}.pc" @ONLY CONTENT [[
Name: @name@
Description: Made by kernelmill
Version: @abi_version@
Requires: @requires@
Cflags: -I${pcfiledir}/@relative_include_directory@
Libs: -L${pcfiledir}/.. -l@name@ @link_flags@
]])

  set(config_directory "${CMAKE_INSTALL_LIBDIR}/cmake/${name}")
  install(TARGETS ${name} EXPORT ${name}-targets)
  install(DIRECTORY include/ TYPE INCLUDE)
  install(EXPORT ${name}-targets NAMESPACE ${namespace} DESTINATION "${config_directory}")
  install(FILES "${package}-config.cmake" "${package}-config-version.cmake"
    DESTINATION "${config_directory}")
  install(FILES "${package}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()
