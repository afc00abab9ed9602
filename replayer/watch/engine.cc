#include "replayer/watch/engine.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/float_mode.h"
#include "core/step_set.h"
#include "replayer/watch/recorded_evidence.h"

namespace steptape {
namespace {

using Occasion = WatchEngine::Occasion;

bool RunsOn(Occasion occasion, Condition condition) {
  if ((occasion == Occasion::kInitial) != (condition == Condition::kInitialization)) return false;
  return occasion != Occasion::kAfterOp || !NeedsPreviousValue(condition);
}

}  // namespace

Watchpoint WatchpointOf(const Rule& rule) {
  return {rule.evaluator, [selector = rule.selector](const Entry& entry, uint32_t slot) {
            return selector.Matches(entry.node->name, slot, entry.node->kind);
          }};
}

std::string DescribeUndecided(const Hit& hit) {
  return fmt::format("watchpoint {} cannot be decided on {} in step {}: {}", hit.watchpoint, hit.tensor.name(),
                     FormatStep(hit.step->number), hit.why_not_recorded);
}

void WatchEngine::Set(int id, Watchpoint watchpoint) {
  watchpoints_.insert_or_assign(id, Armed{std::move(watchpoint), nullptr, {}});
}

void WatchEngine::BeginStep() {
  evaluated_.clear();
  for (auto& [id, armed] : watchpoints_) armed.ops_seen = 0;
}

void WatchEngine::SelectRows(Armed& armed, const std::shared_ptr<const Layout>& layout) {
  armed.layout = layout;
  armed.watched_rows.assign(layout->rows(), 0);
  for (const Entry& entry : layout->entries()) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      armed.watched_rows[entry.first_row + slot] = armed.watchpoint.watches(entry, slot) ? 1 : 0;
    }
  }
}

void WatchEngine::PassOver(const Step& step, std::span<const Entry> ops) {
  for (auto& [id, armed] : watchpoints_) {
    if (!RunsOn(Occasion::kAfterOp, armed.watchpoint.evaluator.condition())) continue;
    if (armed.layout != step.layout) SelectRows(armed, step.layout);
    auto& evaluated = evaluated_[id];
    evaluated.resize(step.layout->rows());
    for (const Entry& op : ops) {
      for (uint32_t row = op.first_row; row < op.first_row + op.node->outputs; ++row) {
        evaluated[row] |= armed.watched_rows[row];
      }
    }
  }
}

void WatchEngine::Evaluate(const std::shared_ptr<const Step>& step, std::span<const Entry> entries, Occasion occasion,
                           std::vector<Hit>& hits) {
  struct Due {
    int id;
    Armed* armed;
    const uint8_t* watched;
    uint8_t* evaluated;  // Null on the occasions that evaluate again.
  };
  std::vector<Due> due;
  for (auto& [id, armed] : watchpoints_) {
    if (!RunsOn(occasion, armed.watchpoint.evaluator.condition())) continue;
    if (armed.layout != step->layout) SelectRows(armed, step->layout);
    const bool once = occasion == Occasion::kAfterOp || occasion == Occasion::kEndOfStep;
    if (once) evaluated_[id].resize(step->layout->rows());
    due.push_back({id, &armed, armed.watched_rows.data(), once ? evaluated_[id].data() : nullptr});
  }
  if (due.empty()) return;
  const size_t ops = step->layout->ops().size();
  if (occasion == Occasion::kAfterOp) {
    for (const Due& each : due) each.armed->ops_seen += entries.size();
  } else if (occasion == Occasion::kEndOfStep &&
             std::ranges::all_of(due, [ops](const Due& each) { return each.armed->ops_seen == ops; })) {
    entries = entries.subspan(ops);
  }

  const DefaultFloatMode float_mode;
  for (const Entry& entry : entries) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      const uint32_t row = entry.first_row + slot;
      const Tensor tensor(*step, entry, slot);
      for (const auto& [id, armed, watched, evaluated] : due) {
        if (watched[row] == 0 || (evaluated != nullptr && std::exchange(evaluated[row], 1) != 0)) continue;
        armed->was_evaluated = true;
        if (tensor.summary() != nullptr && armed->watchpoint.evaluator.IsClearedBy(*tensor.summary())) continue;
        const bool has_previous = previous_values_ == PreviousValues::kAllTensors || IsHeld(entry.node->kind);
        const RecordedEvidence evidence(trace_, tensor, has_previous);
        const Verdict verdict = armed->watchpoint.evaluator.Evaluate(evidence);
        if (!verdict.reported()) continue;
        hits.push_back({id, step, tensor, verdict,
                        verdict.error_code == kErrorNotRecorded ? evidence.WhatIsMissing() : "",
                        occasion == Occasion::kAfterOp});
      }
    }
  }
}

void WatchEngine::ReportNotRecorded(const std::shared_ptr<const Step>& step, std::span<const Entry> entries,
                                    std::string_view why, std::vector<Hit>& hits) {
  for (const Entry& entry : entries) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      for (const auto& [id, armed] : watchpoints_) {
        if (!RunsOn(Occasion::kRecheck, armed.watchpoint.evaluator.condition()) ||
            !armed.watchpoint.watches(entry, slot))
          continue;
        hits.push_back({id, step, Tensor(*step, entry, slot), {.error_code = kErrorNotRecorded}, std::string(why)});
      }
    }
  }
}

}  // namespace steptape
