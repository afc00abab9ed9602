find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

add_library(steptape_test_support STATIC support/scratch.cc support/unreliable_disk.cc support/workload.cc)
steptape_layer(steptape_test_support PUBLIC)
steptape_unity_build_by_folder(steptape_test_support)
target_link_libraries(steptape_test_support PUBLIC steptape_recorder steptape_replayer GTest::gmock_main)
# Tests spend their time compiling, not running.
target_compile_options(steptape_test_support PUBLIC -O1 -UNDEBUG)

add_custom_target(cpp_tests)
function(steptape_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE steptape_test_support ${test_LIBRARIES})
  steptape_unity_build_by_folder(${name})
  add_dependencies(cpp_tests ${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTIES TIMEOUT 300)
endfunction()

add_library(steptape_summary_cases STATIC core/reference_summary.cc core/summary_cases.cc)
target_link_libraries(steptape_summary_cases PUBLIC steptape_test_support rapidcheck)
add_subdirectory(fake_cuda)

steptape_test(core_test
  SOURCES core/placement_test.cc core/rule_test.cc core/summary_test.cc core/text_test.cc
  LIBRARIES steptape_summary_cases PkgConfig::HWY)
steptape_test(cuda_test
  SOURCES cuda/c_client.c cuda/faults_test.cc cuda/fixture.cc cuda/graphs_test.cc cuda/kernel_test.cc cuda/recording_test.cc
  LIBRARIES steptape_summary_cases fake_cuda)
target_compile_definitions(cuda_test PRIVATE FAKE_CUDA="$<TARGET_FILE:fake_cuda>")
target_compile_options(cuda_test PRIVATE -Wno-missing-field-initializers)  # The kernel's structs have no defaults.
steptape_test(schema_test SOURCES schema/codec_test.cc schema/recipe_test.cc schema/schema_test.cc LIBRARIES PkgConfig::HWY)
steptape_test(recorder_test
  SOURCES recorder/c_api_test.cc recorder/c_client.c recorder/crash_test.cc recorder/disk_faults_test.cc
    recorder/faults_test.cc recorder/receipts_test.cc recorder/recorder_test.cc recorder/ring_test.cc
    recorder/tentative_test.cc recorder/triggers_test.cc)
steptape_test(replayer_test
  SOURCES replayer/check_test.cc replayer/damage_test.cc replayer/diff_test.cc replayer/event_replay_test.cc
    replayer/navigator_test.cc replayer/peers_test.cc replayer/same_hits_test.cc replayer/timeline_test.cc replayer/values_test.cc
  LIBRARIES rapidcheck)
steptape_test(formats_test SOURCES tools/formats_test.cc LIBRARIES steptape_formats nlohmann_json::nlohmann_json)
if(STEPTAPE_TOOLS)
  steptape_test(debugger_test
    SOURCES replayer/broadcast_test.cc replayer/faults_test.cc replayer/mindspore_cases_test.cc replayer/replay_test.cc
    LIBRARIES steptape_debugger steptape_protocol nlohmann_json::nlohmann_json)
endif()
add_subdirectory(fuzz)
