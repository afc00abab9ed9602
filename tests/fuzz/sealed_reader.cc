// Any bytes as the files of a trace, with valid checksums, as someone could make them on purpose.
#include "tests/fuzz/trace_input.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace steptape::testing;
  MemoryDisk disk = UnpackTrace({data, size});
  Reseal(disk);
  ReadEverything(disk);
  return 0;
}
