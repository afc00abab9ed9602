add_library(steptape_recorder STATIC
  arrangement.cc capture_policy.cc environment.cc fault_log.cc fork_guard.cc frame_file.cc job_queue.cc node_table.cc
  open_step.cc recorder.cc recorder_c.cc recording.cc rollup_builder.cc segment_writer.cc shadow_store.cc
  trace_writer.cc writer_thread.cc)
add_library(steptape::recorder ALIAS steptape_recorder)

# Users of the recorder see the public headers and nothing else.
steptape_layer(steptape_recorder PRIVATE)
target_include_directories(steptape_recorder PUBLIC include ${PROJECT_SOURCE_DIR}/core/include)
target_compile_features(steptape_recorder PUBLIC cxx_std_20)
target_link_libraries(steptape_recorder PRIVATE steptape_schema PkgConfig::HWY Threads::Threads)
set_source_files_properties(environment.cc PROPERTIES COMPILE_DEFINITIONS STEPTAPE_VERSION="${PROJECT_VERSION}")
