#include "replayer/analysis/diff/cause.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/magnitude.h"
#include "core/text.h"
#include "replayer/analysis/diff/side.h"
#include "replayer/analysis/judging/profile.h"
#include "replayer/analysis/roles.h"

namespace steptape {
namespace {

constexpr std::string_view kInsideIsUnseen =
    "The trace does not show what runs inside it, or between it and the entry before: other code or settings, random "
    "numbers or another kernel. Level \"ops\" does.";

constexpr std::string_view kUnseenWrite =
    "All else in the step is equal. Something that is not recorded wrote to it: the optimizer, from other state, or "
    "code that ran before the next step.";

// What `ours` has and `theirs` lacks, of "dim=1, size=[2, 3]".
std::string OnlyIn(const std::string& ours, const std::string& theirs) {
  const auto items = [](const std::string& text) {
    std::vector<std::string> all;
    for (const std::string_view piece : Split(text, ",")) {
      if (all.empty() || piece.find('=') != std::string_view::npos) {
        all.emplace_back(Trim(piece));
      } else {
        all.back().append(",").append(piece);
      }
    }
    return all;
  };
  std::vector<std::string> own = items(ours);
  std::erase_if(own, [others = items(theirs)](const std::string& item) {
    return item.empty() || std::ranges::count(others, item) > 0;
  });
  return own.empty() ? "the default" : Join(own, ", ");
}

std::string TypeOf(const Entry& entry) { return entry.node->type.empty() ? entry.node->name : entry.node->type; }

class Inquiry {
 public:
  Inquiry(const Tensor& a, const Tensor& b, const Comparison& comparison)
      : a_(a),
        b_(b),
        in_a_{a.step(), comparison.alignment, true},
        in_b_{b.step(), comparison.alignment, false},
        settings_(comparison.settings),
        by_size_(comparison.by_size),
        error_(by_size_ ? ErrorOf(a, b) : 0),
        same_start_(comparison.same_start ||
                    (by_size_ && comparison.error_of_start && IsJump(*comparison.error_of_start, error_, a, b))) {}

  // Where the op is the same in both, a paired input that differs, and that the step has computed. By size
  // it is the one that differs most, unless that is too little to explain the result.
  std::optional<std::pair<Tensor, Tensor>> DifferingInput() const {
    if (IsHeld(a_.node().kind) || OtherCall(a_.entry(), b_.entry())) return std::nullopt;
    const std::optional<Input> input = FarthestInput();
    return input && !IsTooSmall(input->error) ? std::optional(input->pair) : std::nullopt;
  }

  Divergence Run() const {
    if (a_.node().kind == Kind::kInput && a_.node().inputs.empty() && b_.node().inputs.empty()) {
      return Here(Cause::kInput, "It entered the step from outside, as a batch does, and all before it is equal.");
    }
    if (IsHeld(a_.node().kind)) return OfHeld();
    if (auto found = OtherCall(a_.entry(), b_.entry())) return *found;
    if (auto found = OtherInputs()) return *found;
    if (auto found = OtherView()) return *found;
    if (a_.row().dtype != b_.row().dtype || !std::ranges::equal(a_.shape(), b_.shape())) {
      return Here(Cause::kProgram, "The same inputs gave a result of another dtype or shape.");
    }
    const std::string ours = ArgumentsOf(a_.step(), a_.entry()), theirs = ArgumentsOf(b_.step(), b_.entry());
    const bool has_generator = ours.find(kGenerator) != std::string::npos;
    if (has_generator ? ours != theirs : a_.node().Has(Effect::kRandom)) {
      return Here(Cause::kRng,
                  fmt::format("It draws random numbers{}. The seeds differ, or one run has drawn more before it.",
                              has_generator ? ", and its generator was in another state" : " from the same inputs"));
    }
    for (const auto& [x, y] : PairedInputs()) {
      if (x.WasSkippedAs(Skip::kUndefined)) continue;
      if (x.summary() == nullptr || y.summary() == nullptr) {
        return Here(Cause::kInput, fmt::format("It reads {}, which is not recorded and may differ.", y.name()));
      }
      if (!same_start_ && IsHeld(x.node().kind) && !x.Equals(y)) {
        return Here(
            Cause::kState,
            fmt::format("It reads {}, which differs as the step ends. How it began is not compared.", y.name()));
      }
    }
    if (const std::optional<Input> input = FarthestInput()) {
      return Here(Cause::kUnknown,
                  fmt::format("The relative error jumps here to {:.1e}, from {:.1e} in {}. {}", error_, input->error,
                              input->pair.second.name(),
                              IsPrimitive(a_.node()) ? "The op magnifies that error, or has another kernel."
                                                     : std::string(kInsideIsUnseen)));
    }
    if (a_.node().Has(Effect::kModule))
      return Here(Cause::kUnknown, fmt::format("No input that the trace links to it differs. {}", kInsideIsUnseen));
    const bool all_seen = IsPrimitive(a_.node());
    return Here(Cause::kKernel, all_seen ? "The same op, inputs and arguments gave another result: by another kernel, "
                                           "a nondeterministic one, or faulty hardware."
                                         : "Its recorded inputs are equal. What happens inside it is not recorded, so "
                                           "it may also draw random numbers or read something else.");
  }

 private:
  struct Input {
    std::pair<Tensor, Tensor> pair;
    double error;
  };

  static double ErrorOf(const Tensor& x, const Tensor& y) { return MeasureDistance(x, y, std::nullopt).error; }

  // Whether an input with this error cannot explain the result's.
  bool IsTooSmall(double error) const { return by_size_ && IsJump(error, error_, a_, b_); }

  // Unless it goes by size, that is the first that differs.
  std::optional<Input> FarthestInput() const {
    std::optional<Input> farthest;
    for (const auto& [x, y] : PairedInputs()) {
      const bool computed = IsHeld(x.node().kind) ? IsUpdatedBefore(x) : x.entry().position < a_.entry().position;
      if (!computed || x.summary() == nullptr || y.summary() == nullptr || x.Equals(y)) continue;
      const double error = by_size_ ? ErrorOf(x, y) : 0;
      if (!farthest || error > farthest->error) farthest = {{x, y}, error};
    }
    return farthest;
  }

  // For inputs that the alignment does not pair.
  bool HoldTheSame(const Tensor& x, const Tensor& y) const {
    if (IsHeld(x.node().kind)) return false;
    // Summaries cannot show that two tensors are close.
    return x.Equals(y) || (by_size_ && x.has_values() && y.has_values() && IsTooSmall(ErrorOf(x, y)));
  }

  Divergence Here(Cause cause, std::string message) const {
    return {a_.place(), b_.place(), cause, std::move(message)};
  }

  std::vector<std::pair<Tensor, Tensor>> PairedInputs() const {
    std::vector<std::pair<Tensor, Tensor>> pairs;
    for (const Tensor& x : in_a_.InputsOf(a_.entry())) {
      const Entry* partner = in_a_.Partner(x.entry());
      if (partner != nullptr && in_b_.Reads(b_.entry(), *partner))
        pairs.emplace_back(x, Tensor(b_.step(), *partner, x.slot()));
    }
    return pairs;
  }

  // As with a GAN's two optimizers.
  bool IsUpdatedBefore(const Tensor& held) const { return UpdateOf(held, a_.entry().position) != nullptr; }

  Divergence Extra(const Side& side, const Entry& found_op) const {
    const Entry* forward = side.step.layout->Resolve(found_op.node->forward, found_op);
    const Entry& op = forward != nullptr && side.IsExtraOp(*forward) ? *forward : found_op;
    const std::string scalars = side.Scalars(op);
    Divergence found = {{},
                        {},
                        Cause::kProgram,
                        fmt::format("Only {} runs this {}{}, and {} differs after it.", side.name(), TypeOf(op),
                                    scalars.empty() ? "" : " with " + scalars, b_.name())};
    (side.is_a ? found.a : found.b) = side.PlaceOf(op);
    return found;
  }

  std::optional<Divergence> OtherCall(const Entry& a, const Entry& b) const {
    const std::string ours = in_a_.Scalars(a), theirs = in_b_.Scalars(b);
    // A module's output is only handed on, whatever its class.
    const bool other_type = a.node->type != b.node->type && !(HandsOn(in_a_, a) && HandsOn(in_b_, b));
    if (!other_type && ours == theirs) return std::nullopt;
    Divergence found = {in_a_.PlaceOf(a), in_b_.PlaceOf(b), Cause::kProgram,
                        other_type ? fmt::format("A runs {} here, and B runs {}.", TypeOf(a), TypeOf(b))
                                   : fmt::format("{} has {} in A, and {} in B.", TypeOf(a), OnlyIn(ours, theirs),
                                                 OnlyIn(theirs, ours))};
    if (&a == &a_.entry()) return Here(found.cause, found.message);
    found.message += fmt::format(" {} differs after it.", b_.name());
    return found;
  }

  static bool HandsOn(const Side& side, const Entry& entry) {
    const std::vector<Tensor> inputs = side.InputsOf(entry);
    return entry.node->outputs > 0 && !inputs.empty() && inputs[0].Equals(Tensor(side.step, entry, 0));
  }

  std::optional<Divergence> OtherInputs() const {
    const std::vector<Tensor> ours = in_a_.InputsOf(a_.entry()), theirs = in_b_.InputsOf(b_.entry());
    const auto same = [&](const Tensor& x, const Tensor& y) {
      const bool paired = in_a_.Partner(x.entry()) == &y.entry() && x.slot() == y.slot();
      return paired || HoldTheSame(x, y);
    };
    const auto [x, y] = std::ranges::mismatch(ours, theirs, same);
    if (x == ours.end() && y == theirs.end()) return std::nullopt;
    if (const Entry* extra = in_b_.ExtraOpBehind(b_.entry())) return Extra(in_b_, *extra);
    if (const Entry* extra = in_a_.ExtraOpBehind(a_.entry())) return Extra(in_a_, *extra);
    return Here(Cause::kProgram,
                fmt::format("It reads {} in A, where it reads {} in B.", x == ours.end() ? "nothing" : x->name(),
                            y == theirs.end() ? "nothing" : y->name()));
  }

  // A view has no result of its own, and an edge goes past it to what it shows.
  std::optional<Divergence> OtherView() const {
    for (const Side* side : {&in_b_, &in_a_}) {
      const Entry& op = (side->is_a ? a_ : b_).entry();
      const std::vector<Tensor> inputs = side->InputsOf(op);
      for (uint32_t position = op.position; position-- > 0;) {
        const Entry& view = side->step.layout->ops()[position];
        const auto shows = [&](const Tensor& input) { return side->Reads(view, input.entry()); };
        if (view.node->outputs > 0 || view.node->Has(Effect::kDetach) || std::ranges::none_of(inputs, shows)) continue;
        const Entry* partner = side->Partner(view);
        if (partner == nullptr) return Extra(*side, view);
        if (auto found = side->is_a ? std::nullopt : OtherCall(*partner, view)) return found;
      }
    }
    return std::nullopt;
  }

  Divergence OfHeld() const {
    if (a_.step().layout->ops().empty() || b_.step().layout->ops().empty())
      return Here(Cause::kState, "A step without ops, such as a checkpoint's, does not show what wrote to it.");
    for (const Side* side : {&in_b_, &in_a_}) {
      const Tensor& held = side->is_a ? a_ : b_;
      const bool trained = IsTrained(held.node());
      const std::optional<Tensor> gradient = GradientFor(held, held.entry().position);
      if (gradient && side->Partner(gradient->entry()) == nullptr) {
        const bool is_applied = gradient->node().Is(TensorRole::kAppliedGradient);
        if (const Entry* extra = is_applied ? side->ExtraOpBehind(gradient->entry()) : nullptr)
          return Extra(*side, *extra);
        const bool rewritten = gradient->entry().call > 0 && gradient->node().inputs.empty();
        return rewritten ? Here(Cause::kInput,
                                fmt::format("In {}, something that is no op wrote to its gradient.", side->name()))
                         : Here(Cause::kProgram, fmt::format("Only {} computes this gradient for it: {}.", side->name(),
                                                             gradient->name()));
      }
      for (const Entry& op : side->step.layout->ops()) {
        const bool in_place = op.node->outputs > 0 && (op.node->Has(Effect::kInPlace) || !IsPrimitive(*op.node));
        const bool may_write = trained ? IsUpdate(op) || (op.node->phase == Phase::kOptimizer && in_place)
                                       : op.node->outputs > 0 && side->Reads(op, held.entry());
        if (!may_write || op.node->Is(TensorRole::kLaterWrite)) continue;
        const Entry* partner = side->Partner(op);
        if (partner == nullptr) return Extra(*side, op);
        if (auto found = side->is_a ? std::nullopt : OtherCall(*partner, op)) return *found;
      }
    }
    if (UpdateOf(a_.step()) == nullptr &&
        (settings_.Differ("torch.optimizers") || settings_.Differ("torch.optimizer_settings"))) {
      return Here(Cause::kProgram, "The gradients are equal, but the optimizers or their settings are not.");
    }
    if (settings_.Differ("torch.tied")) {
      return Here(Cause::kState, "The runs tie other parameters together, so an update reaches other tensors.");
    }
    constexpr std::array<std::string_view, 4> kChooseKernels = {"torch", "torch.cpu_capability", "torch.gpu",
                                                                "cpu.vectors"};
    if (std::ranges::any_of(kChooseKernels, [&](std::string_view key) { return settings_.Differ(key); })) {
      return Here(Cause::kKernel, "All else in the step is equal, and its update ran on another build or processor.");
    }
    return Here(Cause::kState, std::string(kUnseenWrite));
  }

  const Tensor &a_, &b_;
  const Side in_a_, in_b_;
  const Settings& settings_;
  bool by_size_;
  double error_;  // Only by size.
  bool same_start_;
};

}  // namespace

bool IsJump(double earlier_error, double error, const Tensor& a, const Tensor& b) {
  return error > kSuspectJump * std::max({earlier_error, EpsilonOf(a.row().dtype), EpsilonOf(b.row().dtype)});
}

Divergence ExplainPair(const Tensor& a, const Tensor& b, const Comparison& comparison) {
  if (comparison.alignment.is_by_modules() && a.node().kind != Kind::kInput) {
    return {a.place(), b.place(), Cause::kProgram,
            "Only one run is compiled, so diff does not compare the ops that made this tensor. Fused kernels round "
            "differently, which --close allows for if both runs kept the values."};
  }
  std::pair root(a, b);
  while (const auto input = Inquiry(root.first, root.second, comparison).DifferingInput()) root = *input;
  Divergence found = Inquiry(root.first, root.second, comparison).Run();
  // A held tensor is compared only after the step's ops, though it may have differed before them.
  if (&root.first.entry() == &a.entry() || (IsHeld(root.first.node().kind) && comparison.same_start)) return found;
  return Inherited({a.place(), b.place(), {}, ""}, found);
}

Divergence ExplainResharded(const Tensor& a, const Tensor& b) {
  if (a.node().kind == Kind::kInput)
    return {a.place(), b.place(), Cause::kInput, "It entered the step from outside, as a batch does."};
  return {
      a.place(), b.place(), Cause::kProgram,
      "Runs that are sharded differently run other ops, and add in another order. That alone changes the last bits, "
      "which --close allows for if both kept the values."};
}

Divergence Inherited(Divergence later, const Divergence& earlier) {
  later.cause = earlier.cause;
  later.message = fmt::format("It comes from a difference in {}, in step {}. {}", earlier.place().tensor,
                              FormatStep(earlier.place().step), earlier.message);
  return later;
}

Divergence AfterSmallerErrors(Divergence found, double earlier_error) {
  if (found.message != kUnseenWrite) return found;
  found.cause = Cause::kUnknown;
  found.message = fmt::format(
      "All before it differs by {:.1e} at most. The optimizer has magnified that, or something that is not recorded "
      "wrote to it.",
      earlier_error);
  return found;
}

std::optional<Divergence> ExplainEndings(const Step& a, const Step& b, const Alignment& alignment) {
  const auto last_result = [](const Step& step) -> const Entry* {
    const auto ops = step.layout->ops();
    const auto last = std::find_if(ops.rbegin(), ops.rend(), [](const Entry& entry) {
      return entry.node->outputs > 0 && entry.node->kind != Kind::kLogged;
    });
    return last == ops.rend() ? nullptr : &*last;
  };
  const Entry *ours = last_result(a), *theirs = last_result(b);
  if (ours == nullptr || theirs == nullptr || alignment.InB(*ours) != nullptr || alignment.InA(*theirs) != nullptr)
    return std::nullopt;
  const Tensor x(a, *ours, 0), y(b, *theirs, 0);
  if (x.summary() == nullptr || y.summary() == nullptr || x.Equals(y)) return std::nullopt;
  return Divergence{x.place(), y.place(), Cause::kProgram,
                    fmt::format("A ends in {}, and B in {}.", TypeOf(*ours), TypeOf(*theirs))};
}

Divergence ExplainStart(const Tensor& a, const Tensor& b) {
  return {a.place(), b.place(), Cause::kState,
          "The runs began the first step that is compared with other values of it."};
}

Divergence ExplainLaterWrite(const Tensor& a, const Tensor& b) {
  const bool in_a = a.node().Is(TensorRole::kLaterWrite), in_b = b.node().Is(TensorRole::kLaterWrite);
  Divergence found = {{}, {}, Cause::kState, ""};
  if (in_a) found.a = a.place();
  if (in_b) found.b = b.place();
  found.message = fmt::format("{} to {} after its update, and the next step begins with other values.",
                              in_a && in_b ? "Both runs write"
                              : in_a       ? "Only A writes"
                                           : "Only B writes",
                              (in_a ? a : b).node().owner);
  return found;
}

Divergence ExplainUnpaired(const Tensor& held, bool in_a, const Settings& settings) {
  const char *has = in_a ? "A" : "B", *lacks = in_a ? "B" : "A";
  Divergence found = {{}, {}, Cause::kState, fmt::format("Only {} has it.", has)};
  (in_a ? found.a : found.b) = held.place();
  if (held.node().kind != Kind::kParameter)
    found.message += fmt::format(" Did {} resume without its optimizer's state?", lacks);
  if (held.node().kind != Kind::kParameter &&
      (settings.Differ("torch.optimizers") || settings.Differ("torch.optimizer_settings"))) {
    found.cause = Cause::kProgram;
    found.message = fmt::format("Only {} has it, because the optimizers or their settings differ.", has);
  }
  const std::string ties = ValueIn(in_a ? settings.b : settings.a, "torch.tied"), prefix = held.node().name + "=";
  for (const std::string_view tie : Split(ties, ", ")) {
    if (!tie.starts_with(prefix)) continue;
    found.message = fmt::format("In {} it is tied to {}. In {} it has come untied, and is a tensor of its own.", lacks,
                                tie.substr(prefix.size()), has);
  }
  return found;
}

}  // namespace steptape
