#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/Stream.h>

#include <optional>
#include <span>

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
  std::optional<c10::Stream> stream = {};  // The one that wrote its outputs, if that is not the current one.
  steptape_meaning meaning = {};
};

// STEPTAPE_EFFECT_NO_GRAD if the entry is in the forward pass of training and autograd is off, and otherwise 0.
inline uint32_t NoGradEffect(const Entry& entry) {
  const bool is_off = !c10::GradMode::is_enabled() && entry.phase == STEPTAPE_FORWARD && *entry.graph == 0;
  return is_off ? STEPTAPE_EFFECT_NO_GRAD : 0;
}

struct Output {
  c10::TensorImpl* tensor;
  const char* skipped = nullptr;             // Why it must not be read.
  std::optional<uint64_t> fingerprint = {};  // Recording it sets this, unless it lies on a device.
  Placing placing = {};
  // Its op has written it, and readers may rely on it, even if it is skipped. Otherwise that means uninitialised.
  bool is_written = false;
  // A tensor with the same elements, to be read in its place.
  c10::TensorImpl* stand_in = nullptr;
};
using Outputs = c10::SmallVector<Output, 4>;

template <typename Given>
Output OutputOf(const Given& given) {
  return {static_cast<c10::TensorImpl*>(given.tensor), given.skipped, {}, given.placing};
}
Outputs OutputsOf(TensorHandles tensors);

// Hands one step's entries to the recorder. An entry that comes again is registered, and then recorded by its id.
class Entries {
 public:
  // Tensors for the portable summarizer, which needs the GIL, and so gets them only once the tape is unlocked.
  using Deferred = std::vector<std::pair<c10::TensorImpl*, steptape_receipt>>;

  Entries(const Host& host, Names& names, Writers& writers) : host_(host), names_(names), writers_(writers) {}
  void BeginStep(const StepSettings& settings);

  // These two tell the journal alone.
  void Begin(const Entry& entry) { Announce(host_.begin_op, entry); }
  void EndUnrecorded(const Entry& entry) { Announce(host_.end_op, entry); }
  // Returns its first output.
  Producer Record(const Entry& entry, std::span<Output> outputs);
  // For a text that a rerun needs, which is kept as bytes.
  Producer RecordText(Name& name, std::string_view text);
  // For entries with one output each, and no edges among them. On a GPU they share a launch.
  std::vector<Producer> RecordTogether(std::span<const Entry> entries, std::span<Output> outputs);
  // From now on no earlier row stands for an unchanged tensor.
  void Distrust() { first_trusted_row_ = static_cast<int32_t>(last_.row) + 1; }

  // The entries since the first of these can be taken back by the second, which leaves their calls uncounted.
  void Mark() { mark_ = {count_, last_}; }
  void Rewind();
  void Unmark() {
    mark_.reset();
    since_mark_.clear();
  }
  // For entries that a graph's replay has recorded.
  void CountCalls(Name& name, int32_t calls) {
    names_.CallsOf(name) += calls;
    if (mark_) since_mark_.insert(since_mark_.end(), calls, &name);
  }
  bool has_mark() const { return mark_.has_value(); }

  void ReportFault(const char* message) { Check(host_.report_fault(settings_.recorder, message)); }
  void Check(steptape_status status);
  // The first error of a strict recorder, or empty.
  const std::string& error() const { return error_; }
  size_t count() const { return count_; }
  Deferred& deferred() { return deferred_; }
  // In a capture: the name of each entry since they were last taken.
  std::vector<Name*> TakeCaptured() { return std::exchange(captured_, {}); }

 private:
  struct Prepared;

  void Prepare(const Entry& entry, std::span<Output> outputs, Prepared& prepared, steptape_op_record& op);
  void ViewOutput(const Entry& entry, const Output& output, Prepared& prepared, steptape_op_record& op) const;
  void Identify(const Entry& entry, Prepared& prepared, steptape_op_record& op);
  Producer Conclude(const Entry& entry, std::span<Output> outputs, const Prepared& prepared);
  // Where it can, an edge says "the latest call", so that a loop's iterations are all the same to the recorder.
  NodeKey::Edge EdgeTo(const Producer& producer);
  void Announce(decltype(Host::begin_op) call, const Entry& entry) {
    Check(call(settings_.recorder, entry.name->text.c_str(), entry.type, entry.phase, entry.source));
  }

  const Host& host_;
  Names& names_;
  Writers& writers_;
  StepSettings settings_ = {};
  size_t count_ = 0;
  steptape_receipt last_ = {};
  int32_t first_trusted_row_ = 0;
  std::optional<std::pair<size_t, steptape_receipt>> mark_;
  std::vector<Name*> since_mark_;
  Deferred deferred_;
  std::vector<Name*> captured_;
  std::string error_;
};

}  // namespace steptape::probe
