#include "replayer/analysis/findings/weights_in_step.h"

#include "core/magnitude.h"

namespace steptape {

std::vector<uint64_t> ReplicaSetsOf(const StepView& view) {
  std::vector<uint64_t> sets(view.parameters().size());
  uint64_t model = 0;
  for (size_t i = 0; i < sets.size(); ++i) {
    const StepView::Parameter& parameter = view.parameters()[i];
    if (parameter.entry == nullptr || parameter.node().meaning.trainable == Flag::kNo) continue;
    const Tensor weight = view.At(*parameter.entry);
    const Placement* placement = weight.placement();
    if (placement == nullptr) {
      model += Hasher()(parameter.node().name) * (weight.row().summary.count + 1);
      sets[i] = parameter.node().meaning.trainable == Flag::kYes ? 1 : 0;
    } else if (const auto index = placement->ranks().IndexOf(view.step().segment.rank);
               index && placement->Has(MeshAxis::Role::kBroadcast)) {
      sets[i] = (Hasher()(placement->text()) + placement->PartAt(*index)) << 2 | 2;
    }
  }
  std::ranges::replace(sets, uint64_t{1}, model | 1);
  return sets;
}

WeightsInStep ReadWeights(Trace& trace, int64_t step, bool initial) {
  const Result<std::shared_ptr<const Step>> own = trace.Load(step);
  const std::shared_ptr<const Step> wanted = !own.ok() ? nullptr : initial ? trace.LoadInitialOf(**own) : *own;
  if (wanted == nullptr) return {};
  StepView view;
  view.Show(wanted);
  const Parallelism parallelism = ParallelismOf(view);
  WeightsInStep found = {{},
                         BatchDigest(view.batch(), view),
                         parallelism.splits_model,
                         parallelism.reduces_gradients,
                         view.update_skipped()};
  const auto fingerprint = [&](const Entry* gradient) {
    const Summary* summary = gradient != nullptr ? view.SummaryOf(*gradient) : nullptr;
    return summary != nullptr && !IsAllZero(*summary) ? summary->fingerprint : 0;
  };
  const std::vector<uint64_t> sets = ReplicaSetsOf(view);
  for (size_t i = 0; i < sets.size(); ++i) {
    const StepView::Parameter& parameter = view.parameters()[i];
    found.has_shards |= parameter.entry != nullptr && view.At(*parameter.entry).is_part();
    const bool may_be_copy = parameter.entry != nullptr && parameter.node().meaning.trainable != Flag::kNo &&
                             (sets[i] != 0 || !view.At(*parameter.entry).is_part());
    const Summary* value = may_be_copy ? view.SummaryOf(*parameter.end) : nullptr;
    if (value == nullptr) continue;

    found.weights.push_back({view.At(*parameter.entry).place(), sets[i], value->fingerprint, !(value->min < value->max),
                             fingerprint(parameter.gradient), fingerprint(parameter.applied),
                             RateOf(*wanted, parameter.node()).value_or(0)});
  }
  return found;
}

}  // namespace steptape
