# Without STEPTAPE_FUZZ the targets are compiled but not linked, so that they keep up with the code.
add_library(steptape_fuzz_support STATIC trace_input.cc)
target_include_directories(steptape_fuzz_support PUBLIC ${PROJECT_BINARY_DIR}/layers/tests)
target_link_libraries(steptape_fuzz_support PUBLIC steptape_replayer)

add_executable(fuzz_seeds seeds.cc)
target_link_libraries(fuzz_seeds PRIVATE steptape_fuzz_support)

add_custom_target(fuzzers DEPENDS fuzz_seeds fuzz_reader fuzz_sealed_reader fuzz_rerun fuzz_rules fuzz_foreign)
foreach(name reader sealed_reader rerun rules foreign)
  if(STEPTAPE_FUZZ)
    add_executable(fuzz_${name} ${name}.cc)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT ${name}.cc)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE steptape_fuzz_support)
endforeach()
target_link_libraries(fuzz_foreign PRIVATE steptape_formats)
