include(CheckLibraryExists)
pkg_check_modules(HWY REQUIRED IMPORTED_TARGET GLOBAL libhwy)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
check_library_exists(xxhash XXH3_64bits_dispatch "" STEPTAPE_XXH_DISPATCH)

add_library(steptape_core STATIC
  enum_names.cc file_system.cc hash.cc selector.cc step_set.cc strided.cc text.cc
  summary/kernels.cc summary/summary.cc
  watch/condition.cc watch/deduction.cc watch/evaluator.cc watch/rule.cc)
steptape_layer(steptape_core PUBLIC)
target_include_directories(steptape_core PUBLIC include)
target_compile_features(steptape_core PUBLIC cxx_std_20)
target_compile_definitions(steptape_core PRIVATE $<$<BOOL:${STEPTAPE_XXH_DISPATCH}>:STEPTAPE_XXH_DISPATCH>)
target_link_libraries(steptape_core PUBLIC fmt::fmt PRIVATE PkgConfig::HWY PkgConfig::XXHASH)

# GCC otherwise regroups the kernel's integer sums until they no longer fit the registers.
set_source_files_properties(summary/kernels.cc PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc>)
