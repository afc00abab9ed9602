// Any bytes, as the files of a trace.
#include "tests/fuzz/trace_input.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace steptape::testing;
  MemoryDisk disk = UnpackTrace({data, size});
  ReadEverything(disk);
  return 0;
}
