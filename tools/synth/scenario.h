#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/clause.h"
#include "tools/synth/graph.h"

namespace steptape::synth {

// Something planted in otherwise healthy values.
struct Event {
  enum class Type { kNan, kInf, kOverflow, kExplode, kVanish, kZero, kShift, kFreeze, kUpdate };
  Type type;
  double amount = 0;  // Its first setting.
  bool spreads = false;
  Selector pattern;
  std::optional<StepSet> steps;

  // Whether its pattern picks this output, and it can happen there.
  bool Strikes(const GraphNode& node, uint32_t slot) const;
  bool HappensIn(int64_t step) const;
};

struct Scenario {
  uint64_t seed = 0;
  int64_t steps = 10;
  double step_seconds = 0.1;
  std::vector<std::string> keep;
  std::vector<Graph> graphs;
  std::vector<Event> events;
};

// docs/testing-a-front-end.md has the language. It refuses what would be too large, and events that cannot happen.
Result<Scenario> ReadScenario(const std::string& path);
// A line for each kind of event, with its settings.
std::string DescribeEvents();

}  // namespace steptape::synth
