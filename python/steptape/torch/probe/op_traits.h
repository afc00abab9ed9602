#pragma once

#include <ATen/record_function.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <memory>
#include <string>

namespace steptape::probe {

// What an op does with its tensors: its schema, and what the schema leaves unsaid.
struct OpTraits {
  enum class Effect {
    kHidden,     // Not recorded, though the ops that it calls are.
    kComputes,   // It writes its results, and the arguments that it declares.
    kViews,      // It neither reads nor writes an element.
    kAllocates,  // Its results are uninitialised.
    kSends,      // A collective, which writes its results some time after it returns.
  };
  enum class Use : uint8_t {
    kNone,  // No tensor, or one that only lends its shape.
    kRead,
    kUpdated,
    kOverwritten,
  };

  std::string type;   // "aten::addmm".
  std::string label;  // "addmm".
  Effect effect = Effect::kComputes;
  c10::SmallVector<Use, 16> arguments;
  c10::SmallVector<bool, 8> new_results;  // For each result, whether it is none of the arguments.
  int workspace = -1;                     // The result that is only partly written.
  bool has_cpu_autocast = false;
  bool has_cuda_autocast = false;
};

class TraitsCache {
 public:
  // Null for what is no op, such as a range that a profiler would show.
  const OpTraits* Of(const at::RecordFunction& call);

 private:
  // An op's name lies in its schema, so the address tells overloads apart.
  ska::flat_hash_map<const char*, std::unique_ptr<OpTraits>> known_;
};

}  // namespace steptape::probe
