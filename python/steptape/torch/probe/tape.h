#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "collectives.h"
#include "probe.h"
#include "writers.h"

namespace steptape::probe {

// An op, or another entry of the trace, on its way to the recorder.
struct Entry {
  Name* name = nullptr;
  const char* type = "";
  const char* source = "";
  const char* graph = "";
  int32_t kind = STEPTAPE_OUTPUT;
  int32_t phase = STEPTAPE_FORWARD;
  Producer forward = {};
  Producers inputs = {};
  // Its one output has not changed since an op wrote it, so it need not be read again.
  bool unchanged = false;
  const char* arguments = "";
  bool keep = false;
  const steptape_collective* collective = nullptr;
};

struct Output {
  c10::TensorImpl* tensor;
  const char* skipped = nullptr;             // Why it must not be read. It then counts as uninitialised.
  std::optional<uint64_t> fingerprint = {};  // Recording it sets this, unless it lies on a device.
  Placing placing = {};
};

template <typename Given>
Output OutputOf(const Given& given) {
  return {static_cast<c10::TensorImpl*>(given.tensor), given.skipped, {}, given.placing};
}

// An op's own scratch memory, which its backward reads. It has a producer, but no contents to speak of.
inline constexpr const char kWorkspace[] = "it is a workspace, and only partly written";

class RecipeBuilder;

// What the probe remembers during one step: names, who wrote what, and the forward op of each backward node. All access
// goes through a Lock.
class Tape {
 public:
  class Lock;
  Tape(const Host& host, const StepSettings& settings);
  ~Tape();

  const StepSettings& settings() const { return settings_; }
  bool listening() const { return listening_.load(std::memory_order_relaxed); }
  bool rerunnable() const { return rerunnable_.load(std::memory_order_relaxed); }
  bool awaits_results() const { return awaits_results_.load(std::memory_order_relaxed); }
  void Listen(bool on) { listening_.store(on, std::memory_order_relaxed); }

 private:
  // An op, and the sequence numbers of the backward nodes that it made.
  struct Forward {
    uint64_t first_node;
    uint64_t end_node;
    Producer op;
  };
  // Steps hand it on, emptied but for its names.
  struct Memory {
    int64_t owner = 0;
    Names names;
    OpCounts outside_modules;
    Writers writers;
    ska::flat_hash_map<const c10::TensorImpl*, Name*> gradients;      // By parameter.
    std::vector<std::pair<uint64_t, std::vector<Forward>>> forwards;  // By thread, and in order.
    size_t entries = 0;
    steptape_receipt last = {};
    int32_t first_trusted_row = 0;
    std::unique_ptr<RecipeBuilder> recipe;
    std::list<Exchange> under_way;
  };
  class Spares;

  const Host& host_;
  const StepSettings settings_;
  std::atomic<bool> listening_ = true;
  std::atomic<bool> rerunnable_ = false;
  std::atomic<bool> awaits_results_ = false;
  std::string recipe_settings_;
  std::mutex mutex_;
  std::unique_ptr<Memory> memory_;  // Null once the step has ended.
  std::string error_;
};

// Locks a tape. If it converts to false the step has ended, and no other method may be called. The host is told of
// deferred tensors after the unlock, because it needs the GIL for that.
class Tape::Lock {
 public:
  explicit Lock(Tape& tape) : tape_(tape), lock_(tape.mutex_) {}
  ~Lock();
  explicit operator bool() const { return tape_.memory_ != nullptr; }

  Names& names() { return tape_.memory_->names; }
  OpCounts& outside_modules() { return tape_.memory_->outside_modules; }
  Writers& writers() { return tape_.memory_->writers; }
  // Null unless the step is rerunnable.
  RecipeBuilder* recipe() { return tape_.rerunnable() ? tape_.memory_->recipe.get() : nullptr; }

  void Declare(const Member& member);
  void BeginRecipe(std::span<const Member> members, const StateRequest& request);
  // The name of a declared parameter's gradient, or null.
  Name* GradientOf(const c10::TensorImpl* parameter) const;

  // These two tell the journal alone.
  void Begin(const Entry& entry) { Announce(tape_.host_.begin_op, entry); }
  void EndUnrecorded(const Entry& entry) { Announce(tape_.host_.end_op, entry); }
  // Hands the entry to the recorder, and returns its first output.
  Producer Record(const Entry& entry, std::span<Output> outputs);
  // The same for an entry that shows memory and is no op. A rerun checks it.
  Producer Show(const Entry& entry, std::span<Output> outputs);
  // Notes that the outputs were written by what `Record` returned.
  void NoteWrites(Producer producer, std::span<const Output> outputs);
  // Records a parameter's gradient as it is now, if it has one.
  void RecordGradient(const c10::TensorImpl& parameter, const char* graph, bool unchanged);

  // Takes a collective that has started. Its results get their entry when one of the next three finds them there.
  void Await(Exchange& exchange);
  // For memory that the run is about to use, so that it must have waited. False if no collective writes to it.
  bool CompleteFor(const c10::TensorImpl& tensor);
  void CompleteThoseDue();
  void CompleteAll();
  // Whether a copy is the last part of a collective: it brings a result from memory that only the backend has seen.
  bool Delivers(const c10::TensorImpl& target, const c10::TensorImpl& source);

  // Code has run that may have written to any tensor without an op, as a custom kernel does.
  void Distrust();

  // The op made the backward nodes that this thread numbered from `first` to just before `end`.
  void NoteForward(uint64_t first, uint64_t end, const Producer& op);
  const Producer* ForwardOf(uint64_t thread, uint64_t node) const;

  void ReportFault(const char* message);
  // Returns the first error of a strict recorder, or null.
  const char* End();

 private:
  // Where it can, an edge says "the latest call", so that a loop's iterations are all the same to the recorder.
  int32_t CallOf(const Producer& producer);
  template <typename Predicate>
  bool CompleteIf(const Predicate& predicate);
  void Complete(std::list<Exchange>::iterator exchange, bool arrived);
  void Check(steptape_status status);
  void Announce(decltype(Host::begin_op) call, const Entry& entry) {
    Check(call(tape_.settings_.recorder, entry.name->text.c_str(), entry.type, entry.phase, entry.source));
  }

  Tape& tape_;
  std::unique_lock<std::mutex> lock_;
  std::vector<std::pair<c10::TensorImpl*, steptape_receipt>> deferred_;
  std::list<Exchange> completed_;  // They let go of their tensors after the unlock.
};

}  // namespace steptape::probe
