#include "replayer/analysis/findings/step_view.h"

#include <algorithm>
#include <numeric>

#include "core/magnitude.h"
#include "core/text.h"
#include "schema/run_facts.h"

namespace steptape {
namespace {

constexpr int32_t kMostLosses = 16;

// 0 if it is not the training loss. Of several names, such as "loss" and "aux_loss", the highest is the total.
int LikenessToLoss(std::string_view logged_name) {
  const std::string name = Lowercase(logged_name);
  if (name == "loss") return 3;
  const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  if (!name.ends_with("loss") || has("val") || has("test")) return 0;
  return has("train") || has("total") ? 2 : 1;
}

}  // namespace

void StepView::Show(std::shared_ptr<const Step> step) {
  new_layout_ = step_ == nullptr || step_->layout != step->layout || !step_->incomplete.empty();
  step_ = std::move(step);
  if (new_layout_) StudyLayout();
}

void StepView::SetContext(const RunContext& run, int64_t when, NonFiniteJudge::Ruling ruling) {
  run_ = run;
  when_ = when;
  ruling_ = std::move(ruling);
}

void StepView::FindParameters() {
  const Layout& layout = *step_->layout;
  std::ranges::fill(parameters_, Parameter());
  for (const Entry& entry : layout.held()) {
    const Node& node = *entry.node;
    if (node.kind != Kind::kParameter || node.outputs == 0) continue;
    const size_t index = parameter_indexes_.try_emplace(node.name, parameters_.size()).first->second;
    if (index == parameters_.size()) parameters_.emplace_back();
    Parameter& parameter = parameters_[index] = {.entry = &entry, .update = layout.LastUpdateOf(entry), .end = &entry};
    for (const Entry* owned : layout.OwnedBy(node.name)) {
      if (owned->node->outputs == 0) continue;
      if (owned->node->Is(TensorRole::kMasterWeight)) parameter.master = owned;
      if (owned->node->Is(TensorRole::kLaterWrite)) parameter.end = owned;
      if (owned->node->kind != Kind::kGradient || parameter.gradient != nullptr) continue;
      const std::span<const Entry* const> calls = layout.Calls(owned->node->name);
      if (std::ranges::any_of(calls, [](const Entry* call) { return call->node->outputs == 0; })) continue;
      parameter.calls = calls;
      parameter.applied = parameter.gradient = &layout.TotalOf(*owned);
      if (const size_t next = parameter.gradient->call + 1;
          next < calls.size() && calls[next]->node->Has(Effect::kInPlace))
        parameter.applied = calls[next];
    }
  }
}

void StepView::StudyLayout() {
  const Layout& layout = *step_->layout;
  graph_ = std::make_shared<const StepGraph>(step_->layout);
  FindParameters();
  trained_.clear();
  batch_.clear();
  has_rollout_ = has_ops_ = false;
  const uint32_t last_update = layout.updates().empty() ? 0 : layout.updates().back()->position;
  logged_losses_.assign(1, {});
  int best_likeness = 0;
  for (const Entry& entry : layout.ops()) {
    const Node& node = *entry.node;
    has_ops_ |= node.Has(Effect::kPrimitive);
    has_rollout_ |= entry.position < last_update && IsSidePass(*entry.graph) && *entry.graph != kEvaluationPass;
    if (node.outputs > 0 && IsBatch(node, *entry.graph)) batch_.push_back(&entry);
    if (node.kind == Kind::kGradient && &layout.TotalOf(entry) == &entry) {
      trained_.push_back({layout.OwnerOf(entry), &entry});
    } else if (node.kind == Kind::kLogged && LikenessToLoss(node.name) > best_likeness) {
      best_likeness = LikenessToLoss(node.name);
      logged_losses_[0] = layout.Calls(node.name);
    } else if (node.Has(Effect::kUpdate) && node.meaning.optimizer > 0 && node.meaning.optimizer < kMostLosses) {
      const auto optimizer = static_cast<size_t>(node.meaning.optimizer);
      logged_losses_.resize(std::max(logged_losses_.size(), optimizer + 1));
      logged_losses_[optimizer] = layout.Calls("loss" + std::to_string(optimizer));
    }
  }
}

std::optional<StepView::Loss> StepView::loss() const {
  std::optional<Loss> first;
  for (uint32_t optimizer = 0; !first && optimizer < loss_count(); ++optimizer) first = LossOf(optimizer);
  return first;
}

std::optional<StepView::Loss> StepView::LossOf(uint32_t optimizer, size_t most) const {
  const bool logged = std::ranges::any_of(logged_losses_, [](const auto& calls) { return !calls.empty(); });
  if (!logged && optimizer > 0) return std::nullopt;
  const Entry* largest = nullptr;
  std::vector<double> values;
  for (const Entry* entry : logged ? logged_losses_.at(optimizer) : graph_->differentiated()) {
    const Summary* summary = SummaryOf(*entry);
    if (summary == nullptr || summary->count != 1) continue;
    if (largest == nullptr || (SummaryOf(*largest)->all_finite() && !(summary->max <= SummaryOf(*largest)->max)))
      largest = entry;
    values.push_back(summary->max);
  }
  if (largest == nullptr) return std::nullopt;
  if (values.size() > most && SummaryOf(*largest)->all_finite()) {
    std::ranges::sort(values);
    values.resize(most);
  }
  const double sum = std::accumulate(values.begin(), values.end(), 0.0), count = static_cast<double>(values.size());
  return Loss{largest, sum / count / (logged ? 1 : loss_scale().value_or(1)), count};
}

double LargestGradient(const StepView& view) {
  double largest = 0;
  for (const StepView::Trained& trained : view.trained()) {
    const Summary* summary = view.SummaryOf(*trained.gradient);
    if (summary != nullptr && !summary->all_finite()) return 0;
    if (summary != nullptr && AbsMax(*summary) > largest) largest = AbsMax(*summary);
  }
  return largest;
}

std::optional<double> RateOf(const Step& step, const Node& parameter) {
  const Meaning& meaning = parameter.meaning;
  const std::string name = meaning.optimizer > 0 ? "lr" + std::to_string(meaning.optimizer) : "lr";
  const std::optional<double> own =
      meaning.group > 0 ? LoggedNumber(step, name + ".group" + std::to_string(meaning.group)) : std::nullopt;
  return own ? own : LoggedNumber(step, name);
}

}  // namespace steptape
