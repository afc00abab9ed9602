#include "tools/synth/synthesize.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <unordered_set>

#include "core/errors.h"
#include "core/hash.h"
#include "core/numbers.h"
#include "core/random.h"
#include "core/text.h"
#include "schema/model.h"
#include "steptape/recorder.h"

namespace steptape::synth {
namespace {

using Type = Event::Type;

constexpr int64_t kBeginningNs = 1'700'000'000'000'000'000;
constexpr double kHealthyUpdate = 0.01;

// One output of a node, through all steps.
class Series {
 public:
  Series(const Scenario& scenario, const GraphNode& node, uint32_t slot)
      : node_(&node),
        output_(&node.outputs[slot]),
        random_(Random(scenario.seed).For(Checksum(BytesOfText(node.name))).For(slot)),
        rectified_(Lowercase(node.type) == "relu") {
    for (const Event& event : scenario.events) {
      if (event.Strikes(node, slot)) events_.push_back(&event);
    }
  }

  const Event* Planted(Type type, int64_t step) const {
    const auto found = std::ranges::find_if(
        events_, [&](const Event* event) { return event->type == type && event->HappensIn(step); });
    return found != events_.end() ? *found : nullptr;
  }

  const Event* Spreading(int64_t step) const {
    const auto found =
        std::ranges::find_if(events_, [&](const Event* event) { return event->spreads && event->HappensIn(step); });
    return found != events_.end() ? *found : nullptr;
  }

  // For each step in turn. `inherited` is a NaN or Inf that has spread to it.
  TensorView ValuesIn(int64_t step, const Event* inherited, std::vector<double>& numbers) {
    IsHeld(node_->kind) ? Move(step, numbers) : Draw(step, numbers);
    for (const Event* event : events_) {
      if (event->HappensIn(step)) Plant(*event, step, numbers);
    }
    if (inherited != nullptr && HasNan(output_->dtype)) Plant(*inherited, step, numbers);
    FromDoubles(numbers, output_->dtype, bytes_);
    return {bytes_.data(), output_->dtype, output_->shape};
  }

  // Large tensors are not worth their memory between steps.
  void Release() {
    if (bytes_.size() > 4096) bytes_ = Bytes();
  }

 private:
  // Sizes from 0.1 to 1, a hundredth of that in the backward pass, and from 1 to 9 for integers and fp4.
  void Draw(int64_t step, std::vector<double>& numbers) const {
    const DType dtype = output_->dtype;
    const bool whole = !IsFloating(dtype) || IsFloat4(dtype);
    const bool positive = rectified_ || IsUnsigned(dtype) || dtype == DType::kFloat8E8M0Fnu || output_->shape.empty();
    const double scale = node_->phase == Phase::kBackward && !whole ? 0.01 : 1;
    Random random = random_.For(step);
    numbers.resize(output_->elements() * NumbersPerElement(dtype));
    for (size_t i = 0; i < numbers.size(); ++i) {
      const double fraction = random.Fraction();
      const double size = whole ? 1 + std::floor(9 * fraction) : (1 + 9 * fraction) / 10 * scale;
      const bool negative = random.Next() % 2 == 1;
      // The first is never zero, so that no tensor is all zero by chance.
      const bool zero = negative && i > 0 && (rectified_ || dtype == DType::kBool);
      numbers[i] = zero ? 0 : negative && !positive ? -size : size;
    }
  }

  // Each number grows or shrinks by a share of itself, towards its initial size, so that none drifts away.
  void Move(int64_t step, std::vector<double>& numbers) {
    Draw(kInitialStep, numbers);
    if (step == kInitialStep) held_ = numbers;
    if (step != kInitialStep && Planted(Type::kFreeze, step) == nullptr) {
      const Event* update = Planted(Type::kUpdate, step);
      Random random = random_.For(step);
      for (size_t i = 0; i < held_.size(); ++i) {
        const double share = update != nullptr ? update->amount : kHealthyUpdate * (0.5 + random.Fraction());
        held_[i] *= std::abs(held_[i]) > std::abs(numbers[i]) ? 1 - share : 1 + share;
      }
    }
    numbers = held_;
  }

  void Plant(const Event& event, int64_t step, std::vector<double>& numbers) const {
    const auto overwrite = [&](double count, double value) {
      if (numbers.empty()) return;
      const size_t first = random_.For(step).For(static_cast<uint64_t>(event.type)).Next() % numbers.size();
      for (size_t i = 0; i < std::min(static_cast<size_t>(count), numbers.size()); ++i)
        numbers[(first + i) % numbers.size()] = value;
    };
    if (event.type == Type::kNan) overwrite(event.amount, std::numeric_limits<double>::quiet_NaN());
    if (event.type == Type::kInf) overwrite(event.amount, std::numeric_limits<double>::infinity());
    if (event.type == Type::kZero) overwrite(std::ceil(event.amount * static_cast<double>(numbers.size()) / 100), 0);
    if (event.type == Type::kExplode || event.type == Type::kVanish) {
      for (double& number : numbers) number *= event.amount;
    }
    if (event.type == Type::kShift) {
      for (double& number : numbers) number += event.amount;
    }
  }

  const GraphNode* node_;
  const Output* output_;
  Random random_;
  bool rectified_;
  std::vector<const Event*> events_;
  std::vector<double> held_;
  Bytes bytes_;
};

class Synthesizer {
 public:
  Synthesizer(const Scenario& scenario, Recorder& recorder) : recorder_(recorder) {
    std::map<int32_t, int64_t> tasks;  // By stream.
    std::unordered_set<std::string_view> held;
    for (const Graph& graph : scenario.graphs) {
      for (const GraphNode& node : graph.nodes) {
        if (IsHeld(node.kind) && !held.insert(node.name).second) continue;  // Graphs share a parameter by its name.
        const bool is_task = !IsHeld(node.kind) && node.kind != Kind::kInput;
        Player& player = players_.emplace_back(Player{&graph, &node, is_task ? tasks[node.stream]++ : kNoId});
        player.inputs.assign(node.inputs.begin(), node.inputs.end());
        for (uint32_t slot = 0; slot < node.outputs.size(); ++slot) player.outputs.emplace_back(scenario, node, slot);
      }
    }
    std::stable_partition(players_.begin(), players_.end(),
                          [](const Player& player) { return !IsHeld(player.node->kind); });
  }

  void Record(int64_t step) {
    spreading_ = std::exchange(spreading_from_held_, {});
    for (Player& player : players_) {
      if (step != kInitialStep || IsHeld(player.node->kind)) Record(player, step);
    }
  }

 private:
  struct Player {
    const Graph* graph;
    const GraphNode* node;
    int64_t task;
    std::vector<TensorRef> inputs = {};
    std::vector<Series> outputs = {};
  };

  const Event* InheritedBy(const GraphNode& node) const {
    if (spreading_.empty()) return nullptr;
    for (const std::string& input : node.inputs) {
      if (const auto found = spreading_.find(input); found != spreading_.end()) return found->second;
    }
    return nullptr;
  }

  void Record(Player& player, int64_t step) {
    const GraphNode& node = *player.node;
    const Event* inherited = InheritedBy(node);
    bool overflows = false;
    views_.clear();
    for (Series& output : player.outputs) {
      views_.push_back(output.ValuesIn(step, inherited, numbers_));
      overflows = overflows || output.Planted(Type::kOverflow, step) != nullptr;
      if (const Event* event = inherited != nullptr ? inherited : output.Spreading(step))
        (IsHeld(node.kind) ? spreading_from_held_ : spreading_).emplace(node.name, event);
    }
    const Origin origin = {.scope = node.scope, .graph = IsHeld(node.kind) ? "" : std::string_view(player.graph->name)};
    if (node.kind == Kind::kParameter) {
      recorder_.Parameter(node.name, views_.front(), origin);
    } else if (node.kind == Kind::kState) {
      recorder_.State(node.name, views_.front(), origin);
    } else {
      recorder_.Op({.name = node.name,
                    .type = node.type,
                    .inputs = player.inputs,
                    .outputs = views_,
                    .stream = player.task == kNoId ? kNoId : node.stream,
                    .task = player.task,
                    .phase = node.phase,
                    .forward = node.forward,
                    .origin = origin,
                    .kind = node.kind});
    }
    if (overflows) recorder_.Overflow(node.stream, player.task);
    std::ranges::for_each(player.outputs, &Series::Release);
  }

  Recorder& recorder_;
  std::vector<Player> players_;                                   // Ops in order, and then held tensors.
  std::map<std::string_view, const Event*> spreading_;            // By the nodes that have it in this step.
  std::map<std::string_view, const Event*> spreading_from_held_;  // Ops read those in the next step.
  std::vector<double> numbers_;
  std::vector<TensorView> views_;
};

}  // namespace

Status Synthesize(const Scenario& scenario, const std::string& path,
                  const std::function<void(uint64_t, uint64_t)>& progress) {
  const RecorderOptions options = {
      .keep = scenario.keep,
      .if_exists = IfExists::kError,
      .rank = 0,
      .world_size = 1,
      .run_id = "synthetic",
      .environment = {{std::string(kSyntheticKey), fmt::format("steptape synth, seed {}", scenario.seed)}},
      .max_stall = kForever,
      .budget_bytes = uint64_t{1} << 40,
      .close_timeout = kForever,
      .log = [](std::string_view) {}};  // Close returns the fault.
  STEPTAPE_ASSIGN(Recorder recorder, Recorder::Open(path, options));
  Synthesizer synthesizer(scenario, recorder);
  synthesizer.Record(kInitialStep);
  const auto step_ns = static_cast<int64_t>(scenario.step_seconds * 1e9);
  for (int64_t number = 0; number < scenario.steps && recorder.stats().faults == 0; ++number) {
    progress(number, scenario.steps);
    const int64_t begin = kBeginningNs + number * step_ns;
    const Recorder::Step step = recorder.BeginStep({.times_ns = std::pair(begin, begin + step_ns)});
    synthesizer.Record(number);
  }
  return recorder.Close();
}

}  // namespace steptape::synth
