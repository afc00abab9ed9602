add_library(steptape_recorder STATIC
  c_structs.cc event_log.cc graphs.cc op_screen.cc option_limits.cc pending_results.cc recorder.cc recorder_c.cc
  recording.cc row_settler.cc step_flow.cc tensor_path.cc
  base/announcer.cc base/capture_policy.cc base/drafts.cc base/dump_config.cc base/environment.cc base/fault_log.cc
  base/fork_guard.cc base/node_table.cc
  disk/arrangement.cc disk/directory_check.cc disk/eviction.cc disk/findings.cc disk/job_queue.cc disk/journal_writer.cc
  disk/live_judge.cc disk/open_segments.cc disk/pins.cc disk/rank_claim.cc
  disk/ring.cc disk/rollup_builder.cc disk/rollup_writer.cc disk/trace_writer.cc disk/writer_thread.cc
  steps/drafter.cc steps/gradient_norms.cc steps/open_step.cc steps/tentative.cc steps/step_book.cc steps/value_keeper.cc steps/whereabouts.cc
  summarizers/devices.cc summarizers/host_summarizer.cc summarizers/placer.cc summarizers/shadow_store.cc
  summarizers/cuda/compiler.cc summarizers/cuda/cuda_summarizer.cc summarizers/cuda/driver.cc summarizers/cuda/gpu.cc
  summarizers/cuda/gpu_memory.cc summarizers/cuda/graph_memory.cc summarizers/cuda/job_list.cc summarizers/cuda/job_tracker.cc
  summarizers/cuda/pinned_memory.cc summarizers/cuda/self_test.cc
  triggers/cooldown.cc triggers/live_rules.cc triggers/parameter_keeper.cc triggers/triggers.cc)
add_library(steptape::recorder ALIAS steptape_recorder)

# The library carries the GPU kernel's sources as text, for NVRTC.
foreach(file sample.h cuda/launch.h cuda/kernel_primitives.h cuda/kernel_numbers.h cuda/kernel_reading.h cuda/kernel.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS summarizers/${file})
  file(READ summarizers/${file} text)
  string(APPEND kernel_names "\"recorder/summarizers/${file}\",\n")
  string(APPEND kernel_texts "R\"kernel(${text})kernel\",\n")
endforeach()
configure_file(summarizers/cuda/kernel_sources.h.in generated/kernel_sources.h @ONLY)

# Users of the recorder see the public headers and nothing else.
steptape_layer(steptape_recorder PRIVATE)
target_include_directories(steptape_recorder PUBLIC include ${PROJECT_SOURCE_DIR}/core/include)
target_include_directories(steptape_recorder SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_compile_features(steptape_recorder PUBLIC cxx_std_20)
target_link_libraries(steptape_recorder
  PRIVATE steptape_judge nlohmann_json::nlohmann_json PkgConfig::HWY Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(steptape_recorder PRIVATE STEPTAPE_VERSION="${PROJECT_VERSION}")
steptape_clears_small_structs(steptape_recorder)
steptape_unity_build(steptape_recorder)
