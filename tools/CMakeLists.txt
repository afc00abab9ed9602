find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

add_library(steptape_synth STATIC
  synth/graph_file.cc synth/network.cc synth/scenario.cc synth/synthesize.cc)
steptape_layer(steptape_synth PUBLIC)
target_link_libraries(steptape_synth PUBLIC steptape_core PRIVATE steptape_debugger steptape_protocol steptape_recorder)

add_executable(steptape
  cli/arguments.cc cli/check.cc cli/debug.cc cli/describe.cc cli/diff.cc cli/export.cc cli/extract.cc cli/info.cc
  cli/info_ranks.cc cli/json.cc cli/ls.cc cli/main.cc cli/record.cc cli/recover.cc cli/replay.cc cli/replay_prompt.cc
  cli/rerun.cc cli/show.cc cli/slice.cc cli/snapshot.cc cli/synth.cc cli/terminal.cc cli/values.cc cli/verify.cc cli/why.cc
  debug/breakpoints.cc debug/commands.cc debug/histogram.cc debug/line_editor.cc debug/looking.cc debug/moving.cc)
target_link_libraries(steptape
  PRIVATE steptape_debugger steptape_synth CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::LIBEDIT Threads::Threads)
set_source_files_properties(cli/main.cc PROPERTIES COMPILE_DEFINITIONS STEPTAPE_VERSION="${PROJECT_VERSION}")
# A checkout's command executes steps with the checkout's Python. An installed one finds that beside itself.
if(STEPTAPE_PYTHON AND NOT SKBUILD)
  set(build_python ${Python_EXECUTABLE})
endif()
set_source_files_properties(cli/arguments.cc PROPERTIES COMPILE_DEFINITIONS STEPTAPE_BUILD_PYTHON="${build_python}")

# `steptape record` finds this relative to itself, in the build tree as in an installation.
configure_file(startup/sitecustomize.py ${PROJECT_BINARY_DIR}/share/steptape/startup/sitecustomize.py COPYONLY)
if(SKBUILD)
  install(TARGETS steptape DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(DIRECTORY startup DESTINATION ${SKBUILD_DATA_DIR}/share/steptape FILES_MATCHING PATTERN *.py)
else()
  install(TARGETS steptape)
  install(DIRECTORY startup DESTINATION share/steptape FILES_MATCHING PATTERN *.py)
endif()
