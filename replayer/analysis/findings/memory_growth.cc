#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "core/text.h"
#include "replayer/analysis/findings/table.h"
#include "schema/run_facts.h"

namespace steptape {
namespace {

// Memory that grows from step to step, and what holds on to the autograd graphs of earlier steps.
class MemoryGrowthFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    const Step& step = view.step();
    const std::optional<MemoryUse> memory = MemoryIn(step.events);
    if (!memory) return;
    if (std::exchange(place_, PlaceIn(step, "(memory)")).attempt != step.segment.attempt) readings_.clear();
    fills_buffer_ |= view.has_rollout();
    queues_values_ |= !step.values.empty();
    uint64_t batch_size = 0;
    for (const Entry* input : view.batch()) batch_size += view.At(*input).row().summary.count;
    if (readings_.size() == kMostReadings)
      std::erase_if(readings_, [i = 0](const Reading&) mutable { return i++ % 2 == 1; });
    readings_.push_back({step.number, {memory->host_bytes, memory->device_bytes}, batch_size});
    for (const HeldGraph& held : HeldGraphsIn(step.events)) {
      Holder& holder = holders_.try_emplace(held.name, Holder{held.kind, PlaceOf(held, view)}).first->second;
      ++holder.sightings;
      holder.last_step = step.number;
    }
  }

  // Growth is a trend, and the recorder looks for held graphs in the first step of a roll-up.
  void Skim(const RollUp& /*rollup*/, StepChoice& /*choice*/) override {}

  void Conclude(bool run_has_ended, Conclusions& found) const override {
    const Holder* holder = nullptr;
    std::string holding;
    for (const auto& [name, candidate] : holders_) {
      const bool is_current = !readings_.empty() && readings_.back().step - candidate.last_step <=
                                                        std::max<int64_t>(256, candidate.last_step);
      if (candidate.sightings < (candidate.kind == "buffer" ? 2 : 1) || !is_current ||
          (holder != nullptr && holder->kind == "buffer"))
        continue;
      holder = &candidate;
      holding = fmt::format("The {} {} has a grad_fn, and keeps the autograd graphs of earlier steps alive.",
                            candidate.kind, name);
    }
    std::optional<Diagnosis> growth = FindGrowth(holder != nullptr, run_has_ended);
    const bool is_buffer = holder != nullptr && holder->kind == "buffer";
    if (!growth && !is_buffer) return;
    Diagnosis diagnosis = growth.value_or(Diagnosis{Symptom::kMemoryGrowth, {}, ""});
    if (holder != nullptr) {
      diagnosis.message += (growth ? " " : "") + holding;
      diagnosis.remedy = is_buffer ? "Update it under torch.no_grad(), or from detached tensors."
                                   : "Store detach() or item() of the tensor instead.";
      if (is_buffer) diagnosis.when = diagnosis.until = (diagnosis.place = holder->place).step;
    }
    found.diagnoses.push_back(std::move(diagnosis));
  }

 private:
  static constexpr size_t kMostReadings = 8192;
  static constexpr size_t kWarmUp = 4;
  static constexpr size_t kWindows = 5;
  static constexpr uint64_t kMiB = 1 << 20;
  enum Where : size_t { kHost, kDevice };

  struct Reading {
    int64_t step;
    std::array<uint64_t, 2> bytes;
    uint64_t batch_size;
  };
  struct Holder {
    std::string kind;
    Place place;
    size_t sightings = 0;
    int64_t last_step = 0;
  };

  // A buffer has the line of the op that computed its value.
  static Place PlaceOf(const HeldGraph& held, const StepView& view) {
    const Result<Tensor> buffer = FindTensor(view.step(), held.name);
    if (!buffer.ok()) return PlaceIn(view.step(), held.name);
    Place place = buffer->place();
    for (const Entry& op : view.step().layout->ops()) {
      if (op.node->Has(Effect::kPrimitive) && view.SummaryOf(op) != nullptr && view.At(op).Equals(*buffer))
        PointAt(op, view.step(), place);
    }
    return place;
  }

  // Whether the least use in each fifth of the readings lies well above that of the fifth before. That leaves out
  // peaks, a cache that has filled up, and what is freed at the end of each epoch.
  static bool GrowsSteadily(std::span<const Reading> readings, Where where) {
    std::array<double, kWindows> least = {};
    std::array<uint64_t, kWindows> batch_sizes = {};
    least.fill(HUGE_VAL);
    const int64_t first = readings.front().step, length = readings.back().step - first + 1;
    for (const Reading& reading : readings) {
      const auto window = std::min(
          static_cast<size_t>(static_cast<double>(reading.step - first) / static_cast<double>(length) * kWindows),
          kWindows - 1);
      least.at(window) = std::min(least.at(window), static_cast<double>(reading.bytes.at(where)));
      batch_sizes.at(window) = std::max(batch_sizes.at(window), reading.batch_size);
    }
    const double mean_rise = (least.back() - least.front()) / (kWindows - 1);
    const auto is_slow = [&](double before, double after) { return !(after - before >= 0.3 * mean_rise); };
    return mean_rise > 0 && std::ranges::adjacent_find(least, is_slow) == least.end() &&
           4 * batch_sizes.back() <= 5 * batch_sizes.front();
  }

  std::optional<Diagnosis> FindGrowth(bool has_holder, bool run_has_ended) const {
    const size_t fewest = has_holder ? 2 * kWindows : run_has_ended ? 32 : kPatience;
    // A leak may begin at any step, so ever shorter ends of the run are tried.
    for (auto readings = std::span(readings_).subspan(std::min(kWarmUp, readings_.size())); readings.size() >= fewest;
         readings = readings.last(readings.size() / 2)) {
      for (const Where where : {kDevice, kHost}) {
        const uint64_t before = readings.front().bytes.at(where), after = readings.back().bytes.at(where);
        // The recorder's queue holds kept values, and a replay buffer is meant to grow.
        const uint64_t queue = where == kHost && queues_values_ ? 256 * kMiB : 0;
        const auto steps = static_cast<uint64_t>(readings.back().step - readings.front().step);
        const uint64_t unexplained = std::max(before / 10, queue + std::clamp(steps * kMiB / 2, 64 * kMiB, 128 * kMiB));
        const uint64_t least = has_holder ? 16 * kMiB : unexplained;
        if (after < before + least || (fills_buffer_ && !has_holder) || !GrowsSteadily(readings, where)) continue;
        Place place = place_;
        place.step = readings.front().step;
        return Diagnosis{
            Symptom::kMemoryGrowth,
            std::move(place),
            fmt::format("{} memory grew steadily from {} in step {} to {} in step {}, by {} a step.",
                        where == kHost ? "Host" : "Device", FormatByteSize(before), readings.front().step,
                        FormatByteSize(after), readings.back().step, FormatByteSize((after - before) / steps)),
            {{"growth_gt", static_cast<double>(least), static_cast<double>(after - before)}}};
      }
    }
    return std::nullopt;
  }

  Place place_;
  std::vector<Reading> readings_;  // Of the latest attempt.
  std::map<std::string, Holder> holders_;
  bool fills_buffer_ = false;
  bool queues_values_ = false;
};

}  // namespace

std::unique_ptr<Finder> MakeMemoryGrowthFinder() { return std::make_unique<MemoryGrowthFinder>(); }

}  // namespace steptape
