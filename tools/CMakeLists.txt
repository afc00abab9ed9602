find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
find_path(PROTOZERO_INCLUDE protozero/pbf_reader.hpp REQUIRED)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET libzip)

add_library(steptape_formats STATIC
  convert/formats/array.cc convert/formats/ascend.cc convert/formats/ckpt.cc convert/formats/csv.cc
  convert/formats/device_layout.cc convert/formats/dump_name.cc convert/formats/event_file.cc
  convert/formats/file_name.cc convert/formats/graph.cc convert/formats/naming.cc convert/formats/npy.cc
  convert/formats/safetensors.cc convert/formats/statistics.cc)
steptape_layer(steptape_formats PUBLIC)
target_include_directories(steptape_formats SYSTEM PUBLIC ${PROTOZERO_INCLUDE})
target_link_libraries(steptape_formats
  PUBLIC steptape_core PRIVATE nlohmann_json::nlohmann_json PkgConfig::LIBZIP PNG::PNG ZLIB::ZLIB)
steptape_unity_build(steptape_formats)
# The parsers' tests and fuzzers need no more.
if(NOT STEPTAPE_TOOLS)
  return()
endif()

add_library(steptape_convert STATIC
  convert/output_file.cc convert/staged_output.cc
  convert/import/catalog.cc convert/import/dump.cc convert/import/dumped_ops.cc convert/import/files.cc
  convert/import/import.cc convert/import/job.cc convert/import/step_plan.cc convert/import/step_writer.cc
  convert/import/shards.cc convert/import/survey.cc
  convert/export/arrays.cc convert/export/checkpoints.cc convert/export/dump.cc convert/export/export.cc
  convert/export/exporter.cc convert/export/perfetto.cc convert/export/table.cc convert/export/tensorboard.cc)
target_link_libraries(steptape_convert
  PUBLIC steptape_formats steptape_replayer
  PRIVATE steptape_debugger steptape_protocol steptape_recorder nlohmann_json::nlohmann_json)

find_package(CLI11 REQUIRED)
pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

add_library(steptape_synth STATIC
  synth/graph_file.cc synth/network.cc synth/scenario.cc synth/synthesize.cc)
target_link_libraries(steptape_synth PUBLIC steptape_formats PRIVATE steptape_schema steptape_recorder)

add_library(steptape_present STATIC
  present/comparison.cc present/json.cc present/report_json.cc present/verdicts.cc present/words.cc)
target_link_libraries(steptape_present PUBLIC steptape_formats steptape_replayer nlohmann_json::nlohmann_json)
add_subdirectory(viewer)

add_executable(steptape
  cli/arguments.cc cli/check.cc cli/command.cc cli/compare.cc
  cli/completer.cc cli/completion.cc cli/debug.cc terminal/describe.cc terminal/outline.cc
  cli/diff.cc cli/export.cc cli/extract.cc cli/import.cc cli/info.cc cli/info_ranks.cc cli/ls.cc cli/main.cc
  cli/parser.cc cli/record.cc cli/recover.cc cli/replay.cc cli/replay_prompt.cc cli/report.cc cli/rerun.cc cli/show.cc
  cli/snapshot.cc cli/synth.cc terminal/terminal.cc terminal/values.cc cli/verify.cc cli/view.cc cli/why.cc
  debug/breakpoints.cc debug/commands.cc debug/histogram.cc debug/line_editor.cc debug/looking.cc debug/moving.cc)
target_link_libraries(steptape
  PRIVATE steptape_convert steptape_debugger steptape_synth steptape_viewer CLI11::CLI11 PkgConfig::LIBEDIT Threads::Threads)
target_compile_definitions(steptape PRIVATE STEPTAPE_VERSION="${PROJECT_VERSION}")
# A checkout's command executes steps with the checkout's Python. An installed one finds that beside itself.
if(STEPTAPE_PYTHON AND NOT SKBUILD)
  set(build_python ${Python_EXECUTABLE})
endif()
target_compile_definitions(steptape PRIVATE STEPTAPE_BUILD_PYTHON="${build_python}")

# `steptape record` finds this relative to itself, in an installation or else in the build tree.
set(data_from_bin ${CMAKE_INSTALL_FULL_DATADIR})
if(NOT IS_ABSOLUTE "${CMAKE_INSTALL_DATADIR}")
  file(RELATIVE_PATH data_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR})
endif()
target_compile_definitions(steptape PRIVATE STEPTAPE_DATA_FROM_BIN="${data_from_bin}")
configure_file(startup/sitecustomize.py ${PROJECT_BINARY_DIR}/share/steptape/startup/sitecustomize.py COPYONLY)

steptape_unity_build(steptape_convert steptape_synth steptape_present steptape)
steptape_optimize(2 steptape_formats)
steptape_optimize(1 steptape_convert steptape_synth steptape_present steptape_viewer steptape)
