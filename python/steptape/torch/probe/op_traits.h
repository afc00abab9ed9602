#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <memory>
#include <span>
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
    kReadAndUpdated,  // The schema says that it is only read, so it is no output.
    kUpdated,
    kOverwritten,
  };

  std::string type;                   // "aten::addmm".
  std::string label;                  // "addmm".
  std::string overload;               // "aten::addmm.default".
  std::vector<c10::Argument> schema;  // Of its arguments.
  Effect effect = Effect::kComputes;
  c10::SmallVector<Use, 16> arguments;
  c10::SmallVector<bool, 8> new_results;  // For each result, whether it is none of the arguments.
  // A bit for each result that is not, or only partly, written: always, and without dropout.
  uint32_t workspaces = 0, dropout_seeds = 0;
  int dropout_argument = -1, non_blocking_argument = -1, source_argument = 0;
  const char* why_not_rerun = nullptr;
  uint32_t stated_effects = 0;  // For steptape_meaning.
  bool builtin = false;
  bool mutates = false;  // It writes to an argument.
  // `p.data = other` is no op, but PyTorch calls this one first, while `p` still has its memory.
  bool precedes_assignment = false;
  bool writes = false;   // To a result or an argument.
  bool gathers = false;  // It reads only the elements of its first argument that the others choose.
  bool draws = false;    // From a generator.
  bool has_cpu_autocast = false;
  bool has_cuda_autocast = false;

  // A bit for each result of this call that holds whatever was in its memory before.
  uint32_t UnwrittenResults(std::span<const c10::IValue> given) const;
  // Null for any other call.
  const c10::IValue* SourceOfCopyThatDoesNotBlock(std::span<const c10::IValue> given) const;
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
