include(CheckLibraryExists)
pkg_check_modules(HWY REQUIRED IMPORTED_TARGET GLOBAL libhwy)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
check_library_exists(xxhash XXH3_64bits_dispatch "" STEPTAPE_XXH_DISPATCH)

add_library(steptape_core STATIC
  clause.cc enum_names.cc file_system.cc hash.cc launcher.cc machine.cc numbers.cc placement.cc rank_list.cc selector.cc
  step_set.cc strided.cc text.cc
  posix/descriptor.cc posix/local_file_system.cc posix/mapping.cc posix/process.cc
  summary/kernels.cc summary/summary.cc
  watch/condition.cc watch/deduction.cc watch/evaluator.cc watch/rule.cc)
steptape_layer(steptape_core PUBLIC)
target_include_directories(steptape_core PUBLIC include)
target_compile_features(steptape_core PUBLIC cxx_std_20)
target_compile_definitions(steptape_core PRIVATE $<$<BOOL:${STEPTAPE_XXH_DISPATCH}>:STEPTAPE_XXH_DISPATCH>)
# The kernels keep vectors in structs, which SVE's sizeless ones cannot be. Arm uses NEON. Each x86 target costs seconds
# to compile, and a processor that has SSSE3 without SSE4 is older than 2010.
target_compile_definitions(steptape_core PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
target_link_libraries(steptape_core PUBLIC fmt::fmt PRIVATE PkgConfig::HWY PkgConfig::XXHASH)
steptape_clears_small_structs(steptape_core)
steptape_unity_build(steptape_core)
set_source_files_properties(summary/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # Highway includes it again.
if(STEPTAPE_SANITIZE MATCHES "address" AND CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # The same checks, as calls and traps. Inlined into every kernel, they take Clang many minutes to compile.
  set_property(SOURCE summary/kernels.cc APPEND PROPERTY COMPILE_OPTIONS
    -fsanitize-address-outline-instrumentation -fsanitize-trap=undefined -fno-sanitize=fuzzer-no-link)
endif()
