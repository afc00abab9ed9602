find_package(benchmark REQUIRED)
add_executable(steptape_bench recorder_bench.cc summary_bench.cc)
target_link_libraries(steptape_bench PRIVATE steptape_recorder steptape_core benchmark::benchmark_main)

pkg_check_modules(PEERS REQUIRED IMPORTED_TARGET blosc liblz4)
add_executable(steptape_codec_bench codec_bench.cc)
target_link_libraries(steptape_codec_bench PRIVATE steptape_schema benchmark::benchmark PkgConfig::PEERS)
