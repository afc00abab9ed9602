# Compiles the C++ sources of each folder of a target as one unit. Most of a file's compile time goes into the same
# headers and templates as its neighbours', so this makes a cold build several times faster. The price is that two files
# of one folder cannot use the same name in their anonymous namespaces.
#
# CMake leaves out the sources that have compile options of their own, or SKIP_UNITY_BUILD_INCLUSION.
function(steptape_unity_build)
  foreach(target IN LISTS ARGN)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ${STEPTAPE_UNITY} UNITY_BUILD_MODE GROUP)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cc$")
    foreach(source IN LISTS sources)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME folder)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP "in_${folder}")
    endforeach()
  endforeach()
endfunction()

# -O3 takes much longer to compile, and pays only in the kernels, the codecs and the recorder's hot path.
function(steptape_optimize level)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O${level}>)
  endforeach()
endfunction()

# The same for the units of some folders of a target. Call it after steptape_unity_build. A build without units keeps
# the target's level.
function(steptape_optimize_folders level target)
  foreach(folder IN LISTS ARGN)
    set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${target}.dir/Unity/unity_in_${folder}_cxx.cxx
      PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O${level}>)
  endforeach()
endfunction()
