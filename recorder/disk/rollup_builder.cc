#include "recorder/disk/rollup_builder.h"

#include <algorithm>

#include "schema/run_facts.h"

namespace steptape {
namespace {

void Lower(Extreme& extreme, const Extreme& candidate) {
  if (candidate.value < extreme.value) extreme = candidate;
}

void Raise(Extreme& extreme, const Extreme& candidate) {
  if (candidate.value > extreme.value) extreme = candidate;
}

void NoteNonFinite(RollUpRow& row, uint64_t nan, uint64_t inf, int64_t step) {
  if (nan + inf == 0) return;
  if (row.nan + row.inf == 0 || step < row.first_non_finite_step) row.first_non_finite_step = step;
  row.nan += nan;
  row.inf += inf;
}

void AddSample(RollUpRow& row, const Summary& summary, int64_t step) {
  ++row.samples;
  NoteNonFinite(row, summary.nan, summary.inf(), step);
  // Without a finite number these are NaN, which loses every comparison.
  Lower(row.min, {summary.min, step});
  Raise(row.max, {summary.max, step});
  Lower(row.lowest_abs_mean, {summary.abs_mean, step});
  Raise(row.highest_abs_mean, {summary.abs_mean, step});
}

}  // namespace

uint32_t RollUpBuilder::RowFor(const std::string& name, uint32_t slot, Kind kind) {
  if (const auto found = rows_by_name_.find(std::tie(name, slot, kind)); found != rows_by_name_.end())
    return found->second;
  rollup_.rows.push_back({.name = name, .slot = slot, .kind = kind});
  return rows_by_name_[{name, slot, kind}] = rollup_.rows.size() - 1;
}

void RollUpBuilder::AddStep(const CapturedStep& step, const Arrangement& arrangement) {
  if (rollup_.rows.empty()) first_rows_ = step.tensors.rows.size();
  rollup_.steps.push_back(step.number);
  if (!step.has_summaries) return;  // Its loss event keeps the roll-up from clearing it.
  auto tensor = step.tensors.rows.begin();
  uint64_t batch = 0;
  for (const Arrangement::ProgramSlice& program : arrangement.programs()) {
    const auto [rows, added] = rows_by_program_.try_emplace(program.id);
    for (size_t i = 0; added && i < program.nodes.size(); ++i) {
      const Node& node = program.nodes[i].known->node;
      for (uint32_t slot = 0; slot < node.outputs; ++slot)
        rows->second.push_back({RowFor(node.name, slot, node.kind), IsBatch(node, program.nodes[i].known->graph)});
    }
    for (const auto& [row, is_batch] : rows->second) {
      if (is_batch) batch = WithBatchTensor(batch, tensor->summary);
      if (tensor->skipped() || tensor->summary.unknown != 0) ++rollup_.rows[row].skipped;
      if (!tensor->skipped()) AddSample(rollup_.rows[row], tensor->summary, step.number);
      ++tensor;
    }
  }
  if (std::exchange(last_batch_, batch) == batch && batch != 0 && rollup_.first_repeat == kNoStep)
    rollup_.first_repeat = step.number;
}

void RollUpBuilder::AddEvents(int64_t step, const std::vector<Event>& events) {
  if (std::ranges::find(rollup_.steps, step) == rollup_.steps.end()) return;
  ++rollup_.event_frames;
  for (const Event& event : events) {
    rollup_.overflows += event.kind == EventKind::kOverflow;
    rollup_.losses += event.kind == EventKind::kLoss;
    if (event.kind != EventKind::kScalar) continue;
    const uint32_t row = RowFor(event.name, 0, Kind::kLogged);
    AddSample(rollup_.rows[row], SummarizeScalar(event.value), step);
  }
}

void RollUpBuilder::AddLateEvents(int64_t step, const std::vector<Event>& events) {
  const uint64_t before = rollup_.event_frames;
  AddEvents(step, events);
  rollup_.late_frames += rollup_.event_frames - before;
}

void RollUpBuilder::AddRollUp(const RollUp& finer) {
  if (empty()) first_rows_ = finer.rows.size();
  rollup_.steps.insert(rollup_.steps.end(), finer.steps.begin(), finer.steps.end());
  rollup_.event_frames += finer.event_frames;
  rollup_.overflows += finer.overflows;
  rollup_.losses += finer.losses;
  if (rollup_.first_repeat == kNoStep) rollup_.first_repeat = finer.first_repeat;
  for (const RollUpRow& from : finer.rows) {
    const uint32_t index = RowFor(from.name, from.slot, from.kind);
    RollUpRow& row = rollup_.rows[index];
    row.samples += from.samples;
    row.skipped += from.skipped;
    NoteNonFinite(row, from.nan, from.inf, from.first_non_finite_step);
    Lower(row.min, from.min);
    Raise(row.max, from.max);
    Lower(row.lowest_abs_mean, from.lowest_abs_mean);
    Raise(row.highest_abs_mean, from.highest_abs_mean);
  }
}

RollUp RollUpBuilder::Finish() {
  rows_by_name_.clear();
  rows_by_program_.clear();
  std::ranges::sort(rollup_.steps);
  return std::exchange(rollup_, {});
}

}  // namespace steptape
