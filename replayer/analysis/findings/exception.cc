#include "replayer/analysis/findings/exception.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/numbers.h"
#include "core/strided.h"
#include "core/text.h"
#include "replayer/analysis/roles.h"
#include "schema/implied.h"

namespace steptape {
namespace {

constexpr size_t kMaxOperandsOfException = 4;
constexpr double kIgnoreIndex = -100;

// The tensors that the op read, as far as the trace has them.
class OperandReader {
 public:
  OperandReader(Trace& trace, std::shared_ptr<const Step> step) : steps_{std::move(step)} {
    // A step that is cut short may lack its weights, and an inference step has them only now and then.
    steps_.push_back(trace.LoadPrevious(*steps_[0]));
    steps_.push_back(trace.LoadInitialOf(*steps_[0]));
  }

  std::vector<Tensor> Of(const Ending& ending) const {
    const Layout& layout = *steps_[0]->layout;
    const std::span<const Entry* const> calls = layout.Calls(ending.op);
    if (calls.empty() || calls.back()->node->outputs > 0) return OfModule(ending.op);
    std::vector<Tensor> operands;
    for (const Edge& edge : calls.back()->node->inputs) {
      const Entry* producer = layout.Resolve(edge, *calls.back());
      const uint32_t slot = layout.CallsAndSlot(edge.tensor).second;
      const bool in_step = producer != nullptr && slot < producer->node->outputs;
      Add(in_step ? Tensor(*steps_[0], *producer, slot) : Held(edge.tensor), operands);
    }
    return operands;
  }

 private:
  static void Add(const std::optional<Tensor>& tensor, std::vector<Tensor>& operands) {
    if (tensor && tensor->summary() != nullptr) operands.push_back(*tensor);
  }

  std::optional<Tensor> Held(const std::string& name) const {
    for (const std::shared_ptr<const Step>& step : steps_) {
      const std::span<const Entry* const> calls =
          step != nullptr ? step->layout->Calls(name) : std::span<const Entry* const>();
      if (!calls.empty() && IsHeld(calls.back()->node->kind) && calls.back()->node->outputs > 0)
        return Tensor(*step, *calls.back(), 0);
    }
    return std::nullopt;
  }

  // A module that raised has no entry. Its weight and the model's latest inputs stand in for what it read.
  std::vector<Tensor> OfModule(const std::string& path) const {
    std::vector<Tensor> operands;
    const std::optional<Tensor> weight = Held(path + ".weight");
    if (!weight) return operands;
    Add(weight, operands);
    const Layout& layout = *steps_[0]->layout;
    for (const Entry& entry : layout.ops()) {
      const bool is_latest = entry.node->kind == Kind::kInput && layout.Calls(entry.node->name).back() == &entry;
      if (is_latest && entry.node->outputs > 0) Add(Tensor(*steps_[0], entry, 0), operands);
    }
    return operands;
  }

  std::vector<std::shared_ptr<const Step>> steps_;
};

bool HoldsIndices(const Tensor& tensor) {
  return !IsFloating(tensor.row().dtype) && tensor.row().dtype != DType::kBool && tensor.summary()->count > 0;
}

// For the ops whose first operand has a dimension that the integers index.
std::string DescribeBadIndex(const std::string& op_type, const std::vector<Tensor>& operands) {
  const Effects effects = EffectsOfType(op_type);
  const bool is_table = effects.Has(Effect::kLookup), is_loss = effects.Has(Effect::kClassLoss);
  if ((!is_table && !is_loss) || operands.empty() || operands[0].shape().empty()) return "";
  const Span<int64_t> shape = operands[0].shape();
  const int64_t size = is_table ? shape[0] : shape[std::min<size_t>(1, shape.size() - 1)];
  for (const Tensor& indices : std::span(operands).subspan(1)) {
    if (!HoldsIndices(indices)) continue;
    const Summary& s = *indices.summary();
    const bool too_high = s.max >= static_cast<double>(size),
               too_low = s.min < 0 && !(is_loss && s.min == kIgnoreIndex);
    if (!too_high && !too_low) continue;
    return fmt::format(" The {} in {} reach {:.0f}, and {} has {} {}, from 0 to {}.", is_table ? "indices" : "targets",
                       indices.name(), too_high ? s.max : s.min, operands[0].name(), size,
                       is_table ? "rows" : "classes", size - 1);
  }
  return "";
}

std::string DescribeOperandsOfException(const std::vector<Tensor>& operands) {
  std::vector<std::string> described;
  for (const Tensor& tensor : std::span(operands).first(std::min(operands.size(), kMaxOperandsOfException))) {
    const Summary& s = *tensor.summary();
    std::string text = fmt::format("{} is {} {}", tensor.name(), Name(tensor.row().dtype), FormatShape(tensor.shape()));
    if (s.finite() > 0) text += fmt::format(", from {:.6g} to {:.6g}", s.min, s.max);
    if (!s.all_finite()) text += ", with " + DescribeNonFinite(s);
    described.push_back(std::move(text));
  }
  return described.empty() ? "" : fmt::format(" What went into it: {}.", Join(described, "; "));
}

}  // namespace

std::string DescribeException(const Ending& ending) {
  constexpr size_t kMaxBytes = 200;
  const std::string_view message = Trim(ending.message);
  const std::string_view line = message.substr(0, std::min(message.find('\n'), kMaxBytes));
  return ending.type + (line.empty() ? "" : ": " + ValidUtf8(line)) + (line.size() < message.size() ? " ..." : "");
}

Diagnosis DiagnoseException(Trace& trace, const Attempt& attempt) {
  const Ending& ending = *attempt.ending;
  // A traceback ends at the call of backward(), and the op knows the line that it differentiates.
  const bool has_better_line = !ending.op_source.empty() && (ending.phase == Phase::kBackward || ending.source.empty());
  Place place = {ending.step,
                 attempt.number,
                 trace.rank(),
                 ending.op,
                 0,
                 ending.op_type,
                 "",
                 ending.phase,
                 has_better_line ? ending.op_source : ending.source};
  if (!has_better_line) place.lines = ending.lines;
  std::string message = ending.type + (ending.message.empty() ? "" : ": ") + std::string(Trim(ending.message));
  if (!message.ends_with('.')) message += '.';
  if (std::shared_ptr<const Step> step =
          ending.op.empty() ? nullptr : trace.LoadOfAttempt(attempt.number, ending.step)) {
    if (const std::span<const Entry* const> calls = step->layout->Calls(ending.op); !calls.empty()) {
      place.call = calls.back()->call + (calls.back()->node->outputs > 0 ? 1 : 0);
      place.scope = calls.back()->node->scope;
      place.graph = *calls.back()->graph;
      if (has_better_line && calls.back()->node->source == place.source) place.lines = calls.back()->node->lines;
    }
    const OperandReader reader(trace, std::move(step));
    const std::vector<Tensor> operands = reader.Of(ending);
    const std::string bad_index = DescribeBadIndex(ending.op_type, operands);
    message += bad_index.empty() ? DescribeOperandsOfException(operands) : bad_index;
  }
  Diagnosis diagnosis = {Symptom::kException, std::move(place), std::move(message)};
  diagnosis.time_ns = ending.time_ns;
  return diagnosis;
}

}  // namespace steptape
