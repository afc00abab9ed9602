#include "replayer/analysis/diff/two_programs.h"

#include <algorithm>

#include "core/errors.h"
#include "core/magnitude.h"
#include "replayer/analysis/judging/compared_steps.h"
#include "replayer/analysis/matching/kinship.h"
#include "replayer/analysis/roles.h"

namespace steptape {
namespace {

// What the model's last call returned.
std::vector<Tensor> ModelResultsOf(const Step& step) {
  std::vector<Tensor> results;
  for (const Entry& entry : step.layout->ops()) {
    if (!entry.node->Is(TensorRole::kModelOutput)) continue;
    results.clear();
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      if (const Tensor tensor(step, entry, slot); tensor.summary() != nullptr) results.push_back(tensor);
    }
  }
  return results;
}

std::vector<Tensor> WeightsOf(const StepWithStart& run, const Tensor& module) {
  const Step& step = run.before != nullptr ? *run.before : *run.step;
  const std::string prefix = module.node().name + ".";
  std::vector<Tensor> weights;
  for (const Entry& entry : step.layout->held()) {
    const Tensor held(step, entry, 0);
    if (entry.node->kind == Kind::kParameter && entry.node->name.starts_with(prefix) && held.summary() != nullptr)
      weights.push_back(held);
  }
  return weights;
}

// A weight whose numbers are, in any order, those of none of the others of its size.
std::optional<Tensor> OddWeightAmong(const std::vector<Tensor>& weights, const std::vector<Tensor>& others) {
  for (const Tensor& weight : weights) {
    bool has_size = false, has_numbers = false;
    for (const Tensor& other : others) {
      const double rounding = std::max({EpsilonOf(weight.row().dtype), EpsilonOf(other.row().dtype), 1e-5});
      has_size |= other.summary()->count == weight.summary()->count;
      has_numbers |= ErrorOfSummaries(weight, other) <= rounding;
    }
    if (has_size && !has_numbers) return weight;
  }
  return std::nullopt;
}

class TwoPrograms {
 public:
  TwoPrograms(const StepWithStart& a, const StepWithStart& b, const DiffOptions& options, DiffReport& report)
      : a_(a), b_(b), options_(options), report_(report) {}

  std::optional<Divergence> ByLayers(const KeptProfile& kept) {
    const Profile& profile = kept.profile;
    bool has_results = false;
    for (const ProfileRow& row : profile.rows) {
      const std::vector<OwnedTensor>&ours = kept.a.calls[row.pair.a], &theirs = kept.b.calls[row.pair.b];
      has_results |= row.pair.by_role;
      if (!IsWanted(ours.front().tensor, theirs.front().tensor)) continue;
      if (kept.a.list.layers()[row.pair.a].values.IsShapedLike(kept.b.list.layers()[row.pair.b].values) &&
          !IsTurned(kept, ours.front().tensor)) {
        for (size_t call = 0; call < std::min(ours.size(), theirs.size()); ++call)
          Measure(ours[call].tensor, theirs[call].tensor);
      } else if (profile.jump && &row >= &profile.rows[*profile.jump]) {
        Take(ours.front().tensor, theirs.front().tensor, {.is_apart = true, .error = row.error});
      } else {
        report_.Undecided(fmt::format("{} has other shapes in the two runs, which steptape compare allows for",
                                      theirs.front().tensor.name()));
      }
    }
    if (!has_results && options_.include.empty()) report_.Undecided("the two programs' results could not be paired");
    if (!profile.jump) {
      return Finish(Cause::kUnknown,
                    "The error grows from layer to layer with no jump above rounding, so rounding may be all of it.");
    }
    const ProfileRow& jump = profile.rows[*profile.jump];
    const Tensor &x = kept.a.calls[jump.pair.a].front().tensor, &y = kept.b.calls[jump.pair.b].front().tensor;
    const std::string rise = fmt::format("from {:.1e} to {:.1e}", jump.before, jump.error);
    if (!first_) {
      report_.Note(fmt::format("Within the tolerance, the error jumps {} at {}.", rise, y.name()));
      return std::nullopt;
    }
    first_ = Divergence{x.place(), y.place(), Cause::kProgram, ""};
    first_->Show(x, y, MeasureSqueezed(x, y, options_.tolerance).closeness);
    return AtJump(x, y, rise, /*is_early=*/*profile.jump < 2);
  }

  std::optional<Divergence> ByResults() {
    const std::vector<Tensor> ours = ModelResultsOf(*a_.step);
    auto next = ours.begin();
    for (const Tensor& y : ModelResultsOf(*b_.step)) {
      const auto x =
          std::find_if(next, ours.end(), [&](const Tensor& t) { return t.summary()->count == y.summary()->count; });
      if (x == ours.end()) continue;
      if (IsWanted(*x, y)) Measure(*x, y);
      next = x + 1;
    }
    return Finish(Cause::kUnknown,
                  "The programs' results differ. To find the layer where that begins, keep the values of both runs.");
  }

 private:
  static bool IsTurned(const KeptProfile& kept, const Tensor& tensor) {
    return (kept.a.channels_last || kept.b.channels_last) && tensor.shape().size() == 4;
  }

  bool IsWanted(const Tensor& x, const Tensor& y) const {
    return (IsPicked(options_.include, {}, x) || IsPicked(options_.include, {}, y)) &&
           IsPicked({}, options_.exclude, x) && IsPicked({}, options_.exclude, y);
  }

  void Measure(const Tensor& x, const Tensor& y) {
    const bool same_bits = x.row().dtype == y.row().dtype && x.own_fingerprint() == y.own_fingerprint();
    same_bits ? void(++report_.tensors) : Take(x, y, MeasureSqueezed(x, y, options_.tolerance));
  }

  void Take(const Tensor& x, const Tensor& y, const Distance& distance) {
    ++report_.tensors;
    if (!distance.is_apart) return report_.LetPass(y, distance);
    if (options_.tolerance) ranking_.Add(y, distance);
    if (first_) return;
    first_ = Divergence{x.place(), y.place(), Cause::kUnknown, ""};
    first_->Show(x, y, distance.closeness);
  }

  std::optional<Divergence> AtJump(const Tensor& x, const Tensor& y, const std::string& rise, bool is_early) {
    if (is_early && BatchesDiffer({a_.step}, {b_.step}))
      return Finish(Cause::kInput, fmt::format("The runs' batches differ, and the error jumps here {}.", rise));
    if (const std::optional<Tensor> weight = OddWeightAmong(WeightsOf(b_, y), WeightsOf(a_, x))) {
      return Finish(Cause::kState, fmt::format("The error jumps here {}. No weight of {} in A has the numbers of {}.",
                                               rise, x.name(), weight->name()));
    }
    return Finish(Cause::kProgram,
                  fmt::format("The error jumps here {}. The programs differ in this layer, in the layout of its "
                              "weights, or in what runs just before it.",
                              rise));
  }

  std::optional<Divergence> Finish(Cause cause, std::string message) {
    if (!first_) return std::nullopt;
    first_->cause = cause;
    first_->message = std::move(message);
    first_->ranking = std::move(ranking_);
    return std::move(first_);
  }

  const StepWithStart &a_, &b_;
  const DiffOptions& options_;
  DiffReport& report_;
  std::optional<Divergence> first_;
  Ranking ranking_;
};

}  // namespace

bool AreTwoPrograms(const Step& a, const Step& b, const DiffOptions& options) {
  const Kinship kinship = KinshipOf(*a.layout, *b.layout);
  if (kinship == Kinship::kOneProgram) return false;
  if (kinship == Kinship::kNamesakes)
    return options.tolerance && options.include.empty() && KeepsLayers(a) && KeepsLayers(b);
  return (!ModelResultsOf(a).empty() && !ModelResultsOf(b).empty()) || (KeepsLayers(a) && KeepsLayers(b));
}

std::optional<Divergence> DiffTwoPrograms(const StepWithStart& a, const StepWithStart& b, bool has_trained,
                                          const DiffOptions& options, DiffReport& report) {
  TwoPrograms programs(a, b, options, report);
  std::optional<Divergence> found;
  if (!KeepsLayers(*a.step) || !KeepsLayers(*b.step)) {
    report.Note(
        "The runs are of two programs, and lack the values by which to pair layers, so only the models' results are "
        "compared.");
    found = programs.ByResults();
  } else if (const Result<KeptProfile> kept = ProfileKeptLayers({a.step}, {b.step}, {}); kept.ok()) {
    report.Note("The runs are of two programs, so their layers are paired by value, and nothing else is compared.");
    found = programs.ByLayers(*kept);
  } else {
    report.Undecided(kept.error().message);
  }
  if (!found && (Trains(*a.step) || Trains(*b.step)))
    report.Undecided(
        fmt::format("diff cannot pair the gradients and updates of two programs in step {}", a.step->number));
  if (found && has_trained && found->cause == Cause::kProgram) {
    found->cause = Cause::kUnknown;
    found->message += " Or an earlier update differed, which diff cannot compare.";
  }
  return found;
}

}  // namespace steptape
