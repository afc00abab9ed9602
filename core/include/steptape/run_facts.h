#pragma once

#include <cstdint>
#include <string>

// What a front end may tell the recorder about a step, beside its tensors. Two equal runs need not agree on these.
namespace steptape {

struct MemoryUse {
  uint64_t host_bytes = 0;    // The resident memory of the process, without what it shares or maps from files.
  uint64_t device_bytes = 0;  // What the framework's tensors take on accelerators.
};

// Something in the program that keeps the autograd graphs of many steps alive.
struct HeldGraph {
  std::string name;
  std::string kind;  // "buffer", "attribute" or "variable".
};

// A data loader has delivered batches for a call of the model.
struct LoaderProgress {
  int64_t position = 0;  // The batches that this pass over the data has delivered so far,
  int32_t fetched = 0;   // and how many of them came since the last call.
  int64_t length = 0;    // The batches of a whole pass, or 0 if that is not known.
  bool shuffles = false;
  std::string takes_first_at = {};  // The "file:line" of a `next(iter(loader))` that began the pass.
};

}  // namespace steptape
