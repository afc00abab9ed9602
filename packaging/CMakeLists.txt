# What `cmake --install` and pip put where. Both trees can be moved, unless one of GNUInstallDirs is absolute.
include(CMakePackageConfigHelpers)

if(STEPTAPE_TOOLS)
  # The command finds the second relative to itself.
  install(TARGETS steptape DESTINATION ${CMAKE_INSTALL_BINDIR})
  install(FILES ${PROJECT_SOURCE_DIR}/tools/startup/sitecustomize.py DESTINATION ${CMAKE_INSTALL_DATADIR}/steptape/startup)
endif()

if(SKBUILD)
  install(TARGETS _native DESTINATION .)
  if(STEPTAPE_TOOLS)
    install(PROGRAMS launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME steptape)
  endif()
  return()
endif()

configure_file(exports.map.in exports.map @ONLY)

if(IS_ABSOLUTE "${CMAKE_INSTALL_LIBDIR}")
  set(pc_prefix ${CMAKE_INSTALL_PREFIX})
else()
  file(RELATIVE_PATH prefix_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
  set(pc_prefix "\${pcfiledir}/${prefix_from_pc}")
endif()
# An absolute folder replaces the prefix.
cmake_path(APPEND pc_libdir "\${prefix}" "${CMAKE_INSTALL_LIBDIR}")
cmake_path(APPEND pc_includedir "\${prefix}" "${CMAKE_INSTALL_INCLUDEDIR}")

# Each is installed as a shared library that shows only its public API, so a user's build needs none of our dependencies.
function(steptape_installed_library name description)
  set(target steptape_${name}_shared)
  add_library(${target} SHARED)
  target_link_libraries(${target} PRIVATE steptape_${name})
  # It is never unloaded, because it may leave a signal handler and a thread behind.
  target_link_options(${target} PRIVATE
    LINKER:-z,nodelete,--gc-sections,--no-undefined,--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
  target_compile_features(${target} INTERFACE cxx_std_20)
  file(CONFIGURE OUTPUT empty.cc CONTENT "")  # CMake wants a source.
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
  set_target_properties(${target} PROPERTIES
    LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,steptape_${name},steptape_core"
    LINK_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/exports.map
    EXPORT_NAME ${name} OUTPUT_NAME steptape-${name} VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  install(TARGETS ${target} EXPORT steptape INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${name}/include/ TYPE INCLUDE)

  configure_file(library.pc.in steptape-${name}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/steptape-${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

steptape_installed_library(recorder "Records machine-learning runs, from C or C++20")
if(STEPTAPE_REPLAYER)
  steptape_installed_library(replayer "Replays the summaries and checkpoints of a Steptape trace, to C++20")
endif()
install(DIRECTORY ${PROJECT_SOURCE_DIR}/core/include/ TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)

# A program for one release works with every later one.
write_basic_package_version_file(steptape-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/steptape-config-version.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/steptape)
install(EXPORT steptape NAMESPACE steptape:: FILE steptape-config.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/steptape)
