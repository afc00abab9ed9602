add_executable(fp16_trainer fp16_trainer/device.cc fp16_trainer/main.cc fp16_trainer/network.cc)
target_link_libraries(fp16_trainer PRIVATE steptape::recorder Threads::Threads)
# Traces then name source lines as the repository does. ccache passes paths that are relative to the build directory.
target_compile_options(fp16_trainer PRIVATE -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/= -fmacro-prefix-map=../=)
steptape_unity_build(fp16_trainer)
