find_package(FlatBuffers REQUIRED)
pkg_check_modules(LZ4 REQUIRED IMPORTED_TARGET liblz4)
set(generated ${CMAKE_CURRENT_BINARY_DIR})

# Generated code asserts the library's exact version, so it is made at build time.
add_custom_command(
  OUTPUT ${generated}/trace_generated.h
  COMMAND flatbuffers::flatc --cpp -o ${generated} ${CMAKE_CURRENT_SOURCE_DIR}/trace.fbs
  DEPENDS trace.fbs)

add_library(steptape_schema STATIC
  codec/codec.cc codec/planes.cc codec/shuffle.cc
  decode.cc encode.cc files.cc frame.cc frame_file.cc frame_reader.cc fused_ops.cc implied.cc jobs.cc journal.cc layout.cc ledger.cc
  liveness.cc model.cc packed_trace.cc recipe.cc run_facts.cc segment_writer.cc value_writer.cc ${generated}/trace_generated.h)
steptape_layer(steptape_schema PUBLIC)
target_include_directories(steptape_schema SYSTEM PRIVATE ${generated})
target_link_libraries(steptape_schema PUBLIC steptape_core PRIVATE flatbuffers::flatbuffers PkgConfig::HWY PkgConfig::LZ4)
steptape_clears_small_structs(steptape_schema)
steptape_unity_build(steptape_schema)
# Highway includes this again for each vector target.
set_source_files_properties(codec/planes.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(STEPTAPE_TOOLS)
  pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET GLOBAL grpc++ protobuf)
  find_program(PROTOC protoc REQUIRED)
  find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)
  set(protocol_sources debug_graph.pb.cc debug_grpc.pb.cc debug_grpc.grpc.pb.cc)
  list(TRANSFORM protocol_sources PREPEND ${generated}/)
  add_custom_command(
    OUTPUT ${protocol_sources}
    COMMAND ${PROTOC} -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${generated} --grpc_out ${generated}
            --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} debug_graph.proto debug_grpc.proto
    DEPENDS debug_graph.proto debug_grpc.proto)

  add_custom_target(steptape_generated DEPENDS ${generated}/trace_generated.h ${protocol_sources})  # For the linter.
  add_library(steptape_protocol STATIC ${protocol_sources})
  target_compile_options(steptape_protocol PRIVATE -w -O1)
  steptape_unity_build(steptape_protocol)
  # protoc gives the tables of every file the same names.
  set_source_files_properties(${generated}/debug_graph.pb.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_include_directories(steptape_protocol SYSTEM PUBLIC ${generated})
  target_link_libraries(steptape_protocol PUBLIC PkgConfig::GRPC)
endif()
