#include "replayer/analysis/findings/diagnoser.h"

#include <algorithm>
#include <cmath>

#include "replayer/analysis/findings/loss_curve.h"
#include "replayer/analysis/findings/ranking.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {

Diagnoser::Diagnoser(const Trace& trace) : trace_(trace) {
  for (const FindingKind& kind : FindingKinds()) {
    if (kind.make_finder != nullptr) finders_.push_back(kind.make_finder());
  }
}

RunContext Diagnoser::ContextOf(const Step& step) const {
  const SegmentInfo* info = trace_.InfoOf(step);
  if (info == nullptr) return {};
  const Launch launch = LaunchOf(*info);
  return {.expects_updates = std::ranges::count(info->environment, KeyValues::value_type("torch.optimizers", "")) == 0,
          .has_peers = launch.world_size > 1,
          .launch =
              (launch.run_id_from_scheduler ? 0 : Hasher()(launch.run_id)) + static_cast<uint64_t>(launch.start_step)};
}

// An optimizer cannot have moved the loss before its first update. So if the loss jumps then, it is another model's.
bool Diagnoser::BeginsOtherModel() {
  losses_.resize(std::max<size_t>(losses_.size(), view_.loss_count()));
  bool is_other = false;
  for (uint32_t optimizer = 0; optimizer < view_.loss_count(); ++optimizer) {
    const std::optional<StepView::Loss> loss = view_.LossOf(optimizer);
    if (!loss || !std::isfinite(loss->value)) continue;
    History& earlier = losses_[optimizer];
    if (view_.has_new_optimizer() && earlier.size() > 1 &&
        std::abs(loss->value - MedianOf(earlier.Last(kValuesForLevel))) > 3 * NoiseOf(earlier.Last(kValuesForNoise))) {
      earlier = {};
      is_other = true;
    }
    earlier.Add(loss->value);
  }
  return is_other;
}

void Diagnoser::Add(std::shared_ptr<const Step> step, int64_t when) {
  if (step->number == kInitialStep) return AddOutOfTurn(std::move(step), when);
  if (std::exchange(attempt_, step->segment.attempt) != step->segment.attempt) context_ = ContextOf(*step);
  view_.Show(std::move(step));
  context_.is_other_model = BeginsOtherModel();
  view_.SetContext(context_, when, judge_.Judge(view_.judged()));
  for (const std::unique_ptr<Finder>& finder : finders_) finder->Add(view_);
}

void Diagnoser::AddAgain(std::shared_ptr<const Step> step) {
  const int64_t when = step->number;
  AddOutOfTurn(std::move(step), when);
}

// In a view of its own, because the finders must see each change of view_'s layout.
void Diagnoser::AddOutOfTurn(std::shared_ptr<const Step> step, int64_t when) {
  StepView view;
  view.Show(std::move(step));
  view.SetContext(context_, when, judge_.Judge(view.judged()));
  for (const std::unique_ptr<Finder>& finder : finders_) finder->AddOutOfTurn(view);
}

std::vector<int64_t> Diagnoser::Skim(const RollUp& rollup) {
  // A model whose ops differ in every step would otherwise be read in full.
  constexpr size_t kMostWithNewOps = 2;
  StepChoice choice = {.steps = {rollup.steps.front()}, .all = rollup.losses > 0};
  for (const std::unique_ptr<Finder>& finder : finders_) finder->Skim(rollup, choice);
  if (choice.all) return rollup.steps;
  for (size_t i = 1, found = 0; choice.new_ops && i < rollup.steps.size() && found < kMostWithNewOps; ++i) {
    if (!trace_.HasNewProgram(rollup.steps[i])) continue;
    choice.steps.insert(choice.steps.end(), {rollup.steps[i - 1], rollup.steps[i]});
    ++found;
  }
  std::ranges::sort(choice.steps);
  return choice.steps;
}

bool Diagnoser::NeedsNextStep() const { return std::ranges::any_of(finders_, &Finder::NeedsNextStep); }

Conclusions Diagnoser::Conclude() const {
  Conclusions found;
  const Attempt* attempt = attempt_ ? trace_.FindAttempt(*attempt_) : nullptr;
  const bool has_ended = attempt == nullptr || !attempt->may_be_running();
  for (const std::unique_ptr<Finder>& finder : finders_) finder->Conclude(has_ended, found);
  MergeRelated(found.diagnoses);
  return found;
}

}  // namespace steptape
