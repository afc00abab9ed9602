# The parts of the library that loop over every tensor of every step. They are optimised more than the rest.
add_library(steptape_reading OBJECT
  trace/assembly.cc trace/attempt.cc trace/block_reader.cc trace/joiner.cc trace/latest.cc trace/peers.cc
  trace/rank_status.cc trace/rank_survey.cc trace/roster.cc trace/slice.cc
  trace/segment.cc trace/snapshot.cc trace/step.cc trace/step_loader.cc trace/trace.cc trace/trace_files.cc
  overview/grid.cc overview/layers.cc overview/maps.cc overview/matrix.cc overview/partner.cc overview/sweep.cc
  watch/engine.cc watch/recorded_evidence.cc)
add_library(steptape_comparing OBJECT
  analysis/matching/alignment.cc analysis/matching/kinship.cc analysis/matching/layer_pairs.cc analysis/matching/layers.cc
  analysis/measuring/closeness.cc analysis/measuring/distance.cc analysis/measuring/row_sample.cc analysis/measuring/rows.cc
  analysis/judging/compared_steps.cc analysis/judging/kept_layers.cc analysis/judging/profile.cc)
file(GLOB finders CONFIGURE_DEPENDS analysis/findings/*.cc)
add_library(steptape_findings OBJECT ${finders})
foreach(part steptape_reading steptape_comparing steptape_findings)
  steptape_layer(${part} PRIVATE)
  target_include_directories(${part} PRIVATE include)
  target_link_libraries(${part} PRIVATE steptape_judge)
  steptape_optimize(2 ${part})
endforeach()

add_library(steptape_replayer STATIC
  $<TARGET_OBJECTS:steptape_reading> $<TARGET_OBJECTS:steptape_comparing> $<TARGET_OBJECTS:steptape_findings>
  events/event_replay.cc events/logged.cc
  integrity/copying.cc integrity/recover.cc integrity/verify.cc
  rerun/extract.cc rerun/plan.cc rerun/recomputer.cc worker/worker.cc
  ranks/cluster.cc ranks/job.cc ranks/pool.cc serve.cc ranks/threads.cc
  timeline/moment.cc timeline/navigator.cc timeline/timeline.cc timeline/visible.cc
  analysis/check/check.cc analysis/check/check_tasks.cc analysis/ending.cc analysis/check/job_check.cc analysis/check/job_outcome.cc
  analysis/check/live_check.cc analysis/check/rank_check.cc analysis/resume.cc analysis/roles.cc analysis/check/rollups.cc
  analysis/diff/cause.cc analysis/diff/diff.cc analysis/diff/rank_diff.cc analysis/diff/replica_tasks.cc
  analysis/diff/replicas.cc analysis/diff/report.cc analysis/diff/settings.cc analysis/diff/side.cc
  analysis/diff/step_diff.cc analysis/diff/two_programs.cc
  analysis/why/crossing.cc analysis/why/inside_kernel.cc analysis/why/non_finite_walk.cc analysis/why/surge_walk.cc analysis/why/walk.cc
  analysis/why/baseline.cc analysis/why/row_losses.cc analysis/why/samples.cc analysis/why/spike_scene.cc
  analysis/why/spike_walk.cc analysis/why/why.cc)
add_library(steptape::replayer ALIAS steptape_replayer)
steptape_layer(steptape_replayer PUBLIC)
target_include_directories(steptape_replayer PUBLIC include)
target_link_libraries(steptape_replayer PUBLIC steptape_judge PRIVATE Threads::Threads)
steptape_unity_build(steptape_reading steptape_comparing steptape_findings steptape_replayer)
steptape_optimize(1 steptape_replayer)

# A target of its own, so that whatever only reads traces links neither gRPC nor protobuf.
if(STEPTAPE_TOOLS)
  add_library(steptape_debugger STATIC
    debugger/broadcast.cc debugger/debuggee.cc debugger/faults.cc debugger/graph_messages.cc debugger/grpc_connection.cc
    debugger/position_report.cc debugger/replay.cc debugger/script.cc debugger/scripted_connection.cc
    debugger/session.cc debugger/tensor_messages.cc debugger/transcript.cc debugger/wire_graph.cc debugger/wire_names.cc)
  target_link_libraries(steptape_debugger PUBLIC steptape_replayer PRIVATE steptape_protocol Threads::Threads)
  steptape_unity_build(steptape_debugger)
  steptape_optimize(1 steptape_debugger)
endif()
