#pragma once

#include <memory>

#include "op_traits.h"
#include "recipe_builder.h"
#include "tape.h"

namespace steptape::probe {

// A boxed call shows its whole stack.
template <typename Stack>
Values Last(size_t count, const Stack& stack) {
  return std::span(stack.data(), stack.size()).last(std::min(count, stack.size()));
}

// Autocast will cast the arguments and call the op again, and those calls are the ones to record.
bool AutocastIntervenes(const at::RecordFunction& call, const OpTraits& traits);

// Turns the calls that one thread makes into entries on its step's tape.
class Observer {
 public:
  static Observer& OfThisThread();
  static void SetHost(const Host& host) { host_ = &host; }
  static void FollowRanks(steptape_recorder* recorder);
  Observer() = default;
  ~Observer();

  // Torch calls these around every op, at any depth, and around each backward node.
  void Begin(const at::RecordFunction& call);
  void End(const at::RecordFunction& call);

  // See Probe.
  void Join(std::shared_ptr<Tape> tape, bool evaluating);
  void Enter(ScopeKind kind, const char* name, const char* scope);
  void Leave(ScopeKind kind);
  void LeaveAsOp(const char* type, TensorHandles inputs, TensorHandles results);
  void Record(int32_t kind, const char* name, const char* type, const char* scope, TensorHandles tensors,
              bool unchanged);

  void ReportFault(const char* cause);

  // Hides the ops that recording itself runs, such as those that summarise on a device.
  class Unobserved {
   public:
    explicit Unobserved(Observer& observer) : observer_(observer) { ++observer_.opaque_; }
    ~Unobserved() { --observer_.opaque_; }

   private:
    Observer& observer_;
  };

 private:
  // A module, an optimizer, a backward node or an opaque region that is running.
  struct Scope {
    ScopeKind kind = ScopeKind::kModule;
    const at::RecordFunction* backward = nullptr;  // For a backward node, the range that runs it.
    bool foreign = false;                          // Whether that node runs code that is not torch's own.
    bool builds_graph = false;                     // Whether that node began with grad mode on.
    const char* text = "";  // These two are the caller's. They become `name` when an op first needs it.
    const char* path = "";
    Name* name = nullptr;
    const char* source = nullptr;  // For a backward node, that of its forward op.
    Producer forward;
    uint64_t first_node = 0;
    OpCounts ops;
  };

  bool IsRecording() const { return opaque_ == 0 && tape_ != nullptr && tape_->listening(); }
  // The ops of a rerunnable step go into its recipe even while they get no entries.
  bool IsFollowing() const { return opaque_ == 0 && tape_ != nullptr && tape_->rerunnable(); }
  int32_t Phase() const;
  Stretch CurrentStretch() const;
  void PopTo(size_t size);

  void BeginRange(const at::RecordFunction& call);
  void BeginBackwardNode(const at::RecordFunction& call);
  void BeginOp(const at::RecordFunction& call, const OpTraits& traits);
  void HoldWritten(const OpTraits& traits, Values arguments);
  void BeginEntry(const OpTraits& traits, Values arguments, Tape::Lock& tape);
  void EndOp(const at::RecordFunction& call);
  void EndBackwardNode();

  // observer_ranks.cc has these. The first says whether it has dealt with the call, and the second whether the op is
  // the run's own.
  bool BeginAmongRanks(const at::RecordFunction& call);
  bool CompleteWhatItReads(const OpTraits& traits, Values arguments);
  void BeginCollective(const OpTraits& traits, Values arguments);
  void EndCollective(Exchange exchange, const at::RecordFunction& call);
  void EndWrapping();

  // Where the next op is. It may need the GIL, so it comes before the lock.
  void Locate(const char* type, Entry& entry) const;
  void NameOp(std::string_view label, Tape::Lock& tape, Entry& entry);
  // What to do about an input that no recorded op wrote.
  enum class Unknown { kIgnore, kIntroduce, kIntroduceAndKeep };
  // Adds the edges for one input.
  Writers::Contents Link(c10::TensorImpl& tensor, Unknown unknown, Tape::Lock& tape, Entry& entry) const;

  static inline const Host* host_ = nullptr;
  static inline std::atomic<bool> distributed_ = false;

  std::shared_ptr<Tape> tape_;
  TraitsCache traits_;
  const char* graph_ = "";
  std::vector<Scope> scopes_;
  bool left_scope_had_ops_ = false;  // If not, a module only handed on what it was given.
  int opaque_ = 0;
  int backward_depth_ = 0;
  int last_backward_pass_ = -1;
  uint64_t thread_ = 0;  // Set once it has joined a step, or been told that it may.

  // The op that is running. Those that it calls are part of it.
  struct {
    const at::RecordFunction* call = nullptr;
    const OpTraits* traits = nullptr;
    int exceptions = 0;
    uint64_t first_node = 0;
    bool has_entry = false;
    Entry entry;
    std::string arguments;                                    // The entry's.
    std::vector<std::pair<at::Tensor, const char*>> written;  // With why it must not be read.
    std::vector<at::Tensor> updated_unsaid;
    Stretch stretch = Stretch::kForward;
    PendingCall pending;
    std::optional<Exchange> exchange;
  } op_;
  // The outermost op that is running on a wrapper such as DTensor. The ops on the tensors inside are recorded instead,
  // and the last of them stands for it in the backward pass.
  struct {
    const at::RecordFunction* call = nullptr;
    uint64_t first_node = 0;
    Producer last;
  } wrapping_;
  // The outermost of torch's composite ops that is running, and a number for this call of it.
  struct {
    const at::RecordFunction* call = nullptr;
    uint64_t number = 0;
  } composite_;
  // The custom autograd function that began last. It may hang in code that calls no op.
  struct {
    const at::RecordFunction* call = nullptr;
    Entry entry;
  } foreign_;
};

}  // namespace steptape::probe
