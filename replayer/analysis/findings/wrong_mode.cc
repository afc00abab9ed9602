#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "replayer/analysis/findings/eval_noise.h"
#include "replayer/analysis/findings/table.h"
#include "replayer/analysis/findings/validation_mode.h"

namespace steptape {
namespace {

// A model that goes on training in eval() mode after a validation, one that is validated in training mode, and dropout
// that ignores eval().
class WrongModeFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    if (view.new_layout()) StudyLayout(view);
    const Step& step = view.step();
    ++steps_;
    steps_with_wrong_validation_ += has_wrong_validation_ ? 1 : 0;
    const bool follows = last_step_ == kNoStep || last_step_ == step.facts.previous;
    for (const auto& [entry, module] : trained_in_eval_) {
      if (module->steps_in_eval++ > 0) {
        module->last_in_eval = step.number;
        continue;
      }
      // Where the step before was not read, it may have had a validation.
      const bool after_last_step = module->has_trained && (!follows || module->evaluated_in == last_step_);
      module->is_suspect = after_last_step || module->first_evaluation < entry->position;
      module->first_in_eval = entry->node->outputs > 0 ? view.At(*entry).place() : PlaceIn(step, entry->node->name);
    }
    for (Module* module : evaluated_) module->evaluated_in = step.number;
    is_undecided_ = false;
    for (const auto& [entry, module] : trained_in_eval_) {
      if (!module->is_suspect) continue;
      is_undecided_ |= module->steps_in_eval < kFewestSteps && !left_in_eval_;
      if (module->steps_in_eval >= kFewestSteps && (!left_in_eval_ || left_in_eval_->place.tensor == entry->node->name))
        Report(*module);
    }
    last_step_ = step.number;
  }

  // A module's mode is part of its op.
  void Skim(const RollUp& /*rollup*/, StepChoice& choice) override { choice.new_ops = true; }
  bool NeedsNextStep() const override { return is_undecided_; }

  void Conclude(bool run_has_ended, Conclusions& found) const override {
    // A loop that scores its batch in most steps is choosing what to train on.
    if (wrong_validation_ && 2 * steps_with_wrong_validation_ <= steps_ && (run_has_ended || steps_ >= kFewestSteps))
      found.diagnoses.push_back(*wrong_validation_);
    if (left_in_eval_) found.diagnoses.push_back(*left_in_eval_);
    if (!random_in_eval_) return;
    found.diagnoses.emplace_back(*random_in_eval_).message += AndOthers(random_ops_.size(), "line");
  }

 private:
  static constexpr size_t kFewestSteps = 3;

  struct Module {
    bool has_trained = false;  // In training mode,
    bool has_drawn = false;    // and with a random op of its own.
    uint64_t trained_in_layout = 0, in_eval_in_layout = 0;
    int64_t evaluated_in = kNoStep;
    uint32_t first_evaluation = UINT32_MAX;  // Its position in this layout.
    size_t steps_in_eval = 0;
    bool is_suspect = false;
    Place first_in_eval;
    int64_t last_in_eval = 0;
    std::string consequence;
  };

  void StudyLayout(const StepView& view) {
    for (Module* module : std::exchange(evaluated_, {})) module->first_evaluation = UINT32_MAX;
    trained_in_eval_.clear();
    std::optional<Diagnosis> validation = view.trained().empty() ? std::nullopt : FindValidationInTrainingMode(view);
    has_wrong_validation_ = validation.has_value();
    if (!wrong_validation_) wrong_validation_ = std::move(validation);
    std::vector<const Entry*> in_eval, draws;
    const Entry* evaluated_last = nullptr;
    ++layouts_;
    for (const Entry& entry : view.step().layout->ops()) {
      const Node& node = *entry.node;
      if (node.phase != Phase::kForward) continue;
      if (node.Is(TensorRole::kBatch)) {  // Those lie between two calls, as in Lightning's validation_step.
        for (const Entry* draw : evaluated_last != nullptr ? draws : std::vector<const Entry*>())
          JudgeDraw(*draw, *evaluated_last, view);
        draws.clear();
      }
      if (node.Has(Effect::kRandom) && node.Has(Effect::kPrimitive)) draws.push_back(&entry);
      if (node.meaning.training == Flag::kUnknown) continue;
      Module& module = modules_.try_emplace(node.name).first->second;
      const bool is_training = node.meaning.training == Flag::kYes, is_side_pass = IsSidePass(*entry.graph);
      std::erase_if(draws, [&](const Entry* draw) {
        if (draw->node->scope != node.scope) return false;
        module.has_drawn |= is_training;
        if (!is_training) JudgeDraw(*draw, entry, view);
        return true;
      });
      if (node.Is(TensorRole::kModelOutput)) {
        draws.clear();
        evaluated_last = !is_training && *entry.graph == kEvaluationPass ? &entry : nullptr;
      }
      if (is_side_pass && !is_training && module.first_evaluation == UINT32_MAX) {
        module.first_evaluation = entry.position;
        evaluated_.push_back(&module);
      } else if (!is_side_pass && is_training) {
        module.has_trained = true;
        module.steps_in_eval = 0;
        module.trained_in_layout = layouts_;
      } else if (!is_side_pass && std::exchange(module.in_eval_in_layout, layouts_) != layouts_) {
        in_eval.push_back(&entry);
      }
    }
    // A module returns after those inside it, so this meets the outermost first.
    for (const Entry* entry : in_eval | std::views::reverse) {
      Module& module = modules_.find(entry->node->name)->second;
      const auto encloses = [&](const auto& outer) { return IsWithin(entry->node->scope, outer.first->node->scope); };
      if (module.trained_in_layout == layouts_ || std::ranges::any_of(trained_in_eval_, encloses)) continue;
      if ((!module.has_trained && module.first_evaluation == UINT32_MAX && module.steps_in_eval == 0) ||
          !IsUpdated(*entry->node, view))
        continue;
      module.consequence = Consequence(*entry->node, module, in_eval, view);
      if (!module.consequence.empty()) trained_in_eval_.emplace_back(entry, &module);
    }
  }

  static bool IsUpdated(const Node& module, const StepView& view) {
    return std::ranges::any_of(view.parameters(), [&](const StepView::Parameter& parameter) {
      return parameter.gradient != nullptr && parameter.update != nullptr &&
             IsWithin(parameter.node().scope, module.scope);
    });
  }

  // What eval() mode changes in the module, or "". Batch norm alone may have been frozen on purpose, in a part of the
  // model or from the start.
  std::string Consequence(const Node& outer, const Module& module, const std::vector<const Entry*>& in_eval,
                          const StepView& view) const {
    bool drops = false, normalises = false;
    for (const Entry* entry : in_eval) {
      if (!IsWithin(entry->node->scope, outer.scope)) continue;
      const bool knows_draws = module.has_trained && view.has_ops();  // Then a dropout with p=0 does not count.
      drops |= knows_draws ? modules_.find(entry->node->name)->second.has_drawn : entry->node->Has(Effect::kDropout);
      normalises |= entry->node->Has(Effect::kRunningStatistics);
    }
    if (!drops && !(normalises && module.has_trained && outer.Is(TensorRole::kModelOutput))) return "";
    return drops && normalises ? "dropout is off, and batch norm no longer updates its statistics"
           : drops             ? "dropout is off"
                               : "batch norm no longer updates its statistics";
  }

  void Report(const Module& module) {
    const Place first = left_in_eval_ ? left_in_eval_->place : module.first_in_eval;
    left_in_eval_ = {Symptom::kWrongMode,
                     first,
                     fmt::format("A validation left it in eval() mode, and it trained in that mode from this step on, "
                                 "last in step {}. So {}.",
                                 module.last_in_eval, module.consequence),
                     {{"steps_ge", kFewestSteps, static_cast<double>(module.steps_in_eval)}}};
  }

  // For an op inside a call of the module, or after it.
  void JudgeDraw(const Entry& draw, const Entry& module, const StepView& view) {
    const std::string& identity = draw.node->source.empty() ? draw.node->name : draw.node->source;
    if (random_ops_.contains(identity) || !Regularises(draw, view, draw.position > module.position ? &module : nullptr))
      return;
    random_ops_.insert(identity);
    if (random_in_eval_) return;
    random_in_eval_ = {
        Symptom::kWrongMode, view.At(draw).place(),
        fmt::format("It drops values or adds noise at random, although {} is in eval() mode.", module.node->name)};
    random_in_eval_->remedy = "Make it depend on self.training, as with F.dropout(x, p, training=self.training).";
  }

  StringMap<Module> modules_;
  std::vector<Module*> evaluated_;
  std::vector<std::pair<const Entry*, Module*>> trained_in_eval_;
  uint64_t layouts_ = 0;
  int64_t last_step_ = kNoStep;
  bool is_undecided_ = false;
  std::optional<Diagnosis> left_in_eval_, wrong_validation_, random_in_eval_;
  bool has_wrong_validation_ = false;
  size_t steps_ = 0, steps_with_wrong_validation_ = 0;
  std::set<std::string> random_ops_;
};

}  // namespace

std::unique_ptr<Finder> MakeWrongModeFinder() { return std::make_unique<WrongModeFinder>(); }

}  // namespace steptape
