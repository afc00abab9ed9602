find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(steptape
  cli/arguments.cc cli/check.cc cli/info.cc cli/json.cc cli/ls.cc cli/main.cc cli/replay.cc cli/show.cc cli/slice.cc
  cli/terminal.cc cli/values.cc)
steptape_layer(steptape PRIVATE)
target_link_libraries(steptape PRIVATE steptape_debugger CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads)
set_source_files_properties(cli/main.cc PROPERTIES COMPILE_DEFINITIONS STEPTAPE_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  install(TARGETS steptape DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS steptape)
endif()
