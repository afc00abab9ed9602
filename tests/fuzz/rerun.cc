// Any bytes, as a recipe and as a packed trace.
#include "replayer/rerun/plan.h"
#include "tests/fuzz/trace_input.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace steptape;
  const Bytes input(data, data + size);
  std::ignore = DecodeRecipe(input);
  testing::MemoryDisk disk;
  disk.files["packed"] = input;
  Result<Trace> trace = Trace::Open("packed", {.file_system = &disk});
  if (trace.ok() && !trace->steps().empty()) std::ignore = PlanRerun(*trace, trace->steps().back());
  return 0;
}
