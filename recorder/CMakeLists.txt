add_library(steptape_recorder STATIC
  capture_policy.cc drafts.cc dump_config.cc environment.cc fault_log.cc fork_guard.cc node_table.cc
  open_step.cc option_limits.cc placer.cc recorder.cc recorder_c.cc recording.cc recording_endings.cc
  recording_logs.cc recording_tensors.cc recording_triggers.cc shadow_store.cc
  disk/arrangement.cc disk/directory_check.cc disk/eviction.cc disk/findings.cc disk/job_queue.cc disk/journal_writer.cc
  disk/live_judge.cc disk/open_segments.cc disk/pins.cc disk/rank_claim.cc
  disk/ring.cc disk/rollup_builder.cc disk/rollup_writer.cc disk/trace_writer.cc disk/writer_thread.cc
  triggers/announcer.cc triggers/cooldown.cc triggers/live_rules.cc)
add_library(steptape::recorder ALIAS steptape_recorder)

# Users of the recorder see the public headers and nothing else.
steptape_layer(steptape_recorder PRIVATE)
target_include_directories(steptape_recorder PUBLIC include ${PROJECT_SOURCE_DIR}/core/include)
target_compile_features(steptape_recorder PUBLIC cxx_std_20)
target_link_libraries(steptape_recorder PRIVATE steptape_judge nlohmann_json::nlohmann_json PkgConfig::HWY Threads::Threads)
target_compile_definitions(steptape_recorder PRIVATE STEPTAPE_VERSION="${PROJECT_VERSION}")
steptape_clears_small_structs(steptape_recorder)
steptape_unity_build(steptape_recorder)
