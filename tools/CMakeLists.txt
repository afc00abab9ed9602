find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(steptape
  cli/arguments.cc cli/check.cc cli/info.cc cli/json.cc cli/ls.cc cli/main.cc cli/record.cc cli/recover.cc
  cli/replay.cc cli/show.cc cli/slice.cc cli/snapshot.cc cli/terminal.cc cli/values.cc cli/verify.cc)
steptape_layer(steptape PRIVATE)
target_link_libraries(steptape PRIVATE steptape_debugger CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads)
set_source_files_properties(cli/main.cc PROPERTIES COMPILE_DEFINITIONS STEPTAPE_VERSION="${PROJECT_VERSION}")

# `steptape record` finds this relative to itself, in the build tree as in an installation.
configure_file(startup/sitecustomize.py ${PROJECT_BINARY_DIR}/share/steptape/startup/sitecustomize.py COPYONLY)
if(SKBUILD)
  install(TARGETS steptape DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(DIRECTORY startup DESTINATION ${SKBUILD_DATA_DIR}/share/steptape FILES_MATCHING PATTERN *.py)
else()
  install(TARGETS steptape)
  install(DIRECTORY startup DESTINATION share/steptape FILES_MATCHING PATTERN *.py)
endif()
