# Code includes "<layer>/file.h". The source root is on no include path: each layer's folder is reached through a link
# that only its own target publishes, so including a layer without depending on it does not compile.
function(steptape_layer target visibility)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME layer)
  set(root ${PROJECT_BINARY_DIR}/layers/${layer})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${layer} SYMBOLIC)
  target_include_directories(${target} ${visibility} ${root})
endfunction()
