# Code includes "<layer>/file.h". The source root is on no include path: each layer's folder is reached through a link
# that only its own target publishes, so including a layer without depending on it does not compile.
function(steptape_layer target visibility)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME layer)
  set(root ${PROJECT_BINARY_DIR}/layers/${layer})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${layer} SYMBOLIC)
  target_include_directories(${target} ${visibility} ${root})
endfunction()

# For a target that clears a summary in each turn of a hot loop. GCC would use `rep stos`, whose start-up costs a tenth of
# such a loop.
function(steptape_clears_small_structs target)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES x86_64)
    target_compile_options(${target} PRIVATE -mmemset-strategy=vector_loop:256:noalign,libcall:-1:noalign)
  endif()
endfunction()
