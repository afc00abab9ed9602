find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOSTRIP NB_STATIC NB_SUPPRESS_WARNINGS
  bindings/analysis.cc bindings/compiled_graphs.cc bindings/events.cc bindings/late_exit.cc bindings/module.cc bindings/probe.cc
  bindings/layer_profile.cc bindings/python_frames.c
  bindings/ranks.cc bindings/reader.cc bindings/recorder.cc bindings/rerun.cc bindings/source_lines.cc bindings/timeline.cc bindings/torch_threads.cc)
target_compile_options(nanobind-static PRIVATE -w)
steptape_layer(_native PRIVATE)
steptape_unity_build(_native)
target_link_libraries(_native PRIVATE steptape_recorder steptape_replayer ${CMAKE_DL_LIBS})
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)  # The process may also hold an installed recorder.
target_compile_definitions(_native PRIVATE STEPTAPE_VERSION="${PROJECT_VERSION}")

if(STEPTAPE_SANITIZE)
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/site/steptape)
elseif(NOT SKBUILD)
  # Beside the package's sources, so that a checkout runs in place.
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/steptape)
endif()
