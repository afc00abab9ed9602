#include "tools/synth/scenario.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <set>

#include "core/errors.h"
#include "core/numbers.h"
#include "core/text.h"
#include "steptape/tensor_view.h"

namespace steptape::synth {
namespace {

using Type = Event::Type;

constexpr uint64_t kLargestScenario = 1 << 20;
constexpr int64_t kMostSteps = 10'000'000;
constexpr double kLargestStep = 0x1p30;  // In numbers.
constexpr double kLargestTrace = 0x1p36;
constexpr double kBytesPerSummary = 64;
constexpr size_t kMostEvents = 1000;

// In the order of Event::Type.
std::span<const ClauseForm> Forms() {
  constexpr double kLargest = std::numeric_limits<double>::max();
  constexpr ClauseForm::Setting kCount = {"count", 1, 1, kMostElements}, kSpread = {"spread", 0, 0, 1};
  static const std::vector<ClauseForm> forms = {{"nan", {kCount, kSpread}},
                                                {"inf", {kCount, kSpread}},
                                                {"overflow"},
                                                {"explode", {{"scale", 1e6, 1, kLargest}}},
                                                {"vanish", {{"scale", 1e-10, 0, 1}}},
                                                {"zero", {{"percent", 100, 0, 100}}},
                                                {"shift", {{"by", 100, -kLargest, kLargest}}},
                                                {"freeze"},
                                                {"update", {{"ratio", 0.5, 0, 0.99}}}};
  return forms;
}

Result<int64_t> ParseWithin(std::string_view name, std::string_view text, int64_t least, int64_t most) {
  const std::optional<int64_t> number = ParseInteger(text);
  if (number && *number >= least && *number <= most) return *number;
  return Invalid("{} is '{}', and must be a whole number from {} to {}", name, text, least, most);
}

Result<std::vector<int64_t>> ParseShape(std::string_view text) {
  std::vector<int64_t> shape;
  if (text == "scalar") return shape;
  for (const std::string_view part : Split(text, "x")) {
    const std::optional<int64_t> size = ParseInteger(part);
    if (!size || *size < 0) return Invalid("'{}' is not a shape like 4x8, or scalar", text);
    if (*size > kMostElements) return Invalid("a tensor has at most {} elements, also along one axis", kMostElements);
    shape.push_back(*size);
  }
  return shape;
}

Result<std::vector<DType>> ParseDTypes(std::string_view text) {
  std::vector<DType> all, chosen;
  std::vector<std::string> names;
  for (auto code = static_cast<int>(DType::kBool); code <= static_cast<int>(kLastDType); ++code)
    names.emplace_back(Name(all.emplace_back(static_cast<DType>(code))));
  // A scenario always gives the same trace, so later dtypes do not join these.
  if (text == "all") return std::vector(all.begin(), std::ranges::find(all, DType::kComplex128) + 1);
  for (const std::string_view part : Split(text, ",")) {
    const auto found = std::ranges::find(names, part);
    if (found == names.end()) return Invalid("there is no dtype '{}'. There are all, {}", part, Join(names, ", "));
    chosen.push_back(all[found - names.begin()]);
  }
  return chosen;
}

Status Apply(std::string_view setting, Network& network) {
  const size_t equals = setting.find('=');
  const std::string key = Lowercase(setting.substr(0, equals)), value = Lowercase(setting.substr(equals + 1));
  if (equals != std::string_view::npos && key == "nodes") {
    STEPTAPE_ASSIGN(network.nodes, ParseWithin(key, value, Network::kFewestNodes, kMostNodes));
  } else if (equals != std::string_view::npos && key == "streams") {
    STEPTAPE_ASSIGN(const int64_t streams, ParseWithin(key, value, 1, 1024));
    network.streams = static_cast<int32_t>(streams);
  } else if (equals != std::string_view::npos && key == "shape") {
    STEPTAPE_ASSIGN(network.shape, ParseShape(value));
  } else if (equals != std::string_view::npos && key == "dtype") {
    STEPTAPE_ASSIGN(network.dtypes, ParseDTypes(value));
  } else {
    return Invalid(
        "'{}' is no setting of a graph. Write nodes=N, shape=4x8, dtype=NAME and streams=N, or file=PATH alone",
        setting);
  }
  return {};
}

class Reader {
 public:
  explicit Reader(const std::string& path) : path_(path) {}

  Result<Scenario> Read() && {
    STEPTAPE_TRY(ForEachLine(path_, kLargestScenario, [this](std::string_view line, size_t number) {
      return Take(WithoutComment(line), number);
    }));
    if (given_.empty()) return Invalid("'{}' says nothing. Write a line such as: steps 10", path_);
    if (scenario_.graphs.empty()) scenario_.graphs.push_back(MakeNetwork("net", {}));
    if (!given_.contains("keep")) scenario_.keep = {"*"};
    for (const auto& [line, check] : checks_) {
      if (const Status status = check(); !status.ok()) return Within(fmt::format("{}:{}", path_, line), status.error());
    }
    if (const Status status = CheckSize(); !status.ok()) return Within(path_, status.error());
    return std::move(scenario_);
  }

 private:
  Status Take(std::string_view line, size_t number) {
    const auto [first, rest] = SplitWord(line);
    const std::string word = Lowercase(first);
    const bool repeated = !given_.insert(word).second;
    if (word == "graph") return AddGraph(rest);
    if (word == "keep") return AddKeep(Unquote(rest), number);
    if (word != "seed" && word != "steps" && word != "step_seconds") return AddEvent(line, number);
    if (repeated) return Invalid("{} is given twice", word);
    if (word == "seed") {
      STEPTAPE_ASSIGN(scenario_.seed, ParseWithin(word, rest, 0, std::numeric_limits<int64_t>::max()));
    } else if (word == "steps") {
      STEPTAPE_ASSIGN(scenario_.steps, ParseWithin(word, rest, 1, kMostSteps));
    } else {
      scenario_.step_seconds = ParseNumber(rest).value_or(-1);
      if (!(scenario_.step_seconds >= 0 && scenario_.step_seconds <= 600))
        return Invalid("step_seconds is '{}', and must be from 0 to 600", rest);
    }
    return {};
  }

  Status AddKeep(std::string_view pattern, size_t line) {
    if (pattern == "none") return {};
    STEPTAPE_ASSIGN(const Selector selector, Selector::Parse(pattern));
    scenario_.keep.emplace_back(pattern);
    checks_.emplace_back(line, [this, selector] { return CheckMatches(selector); });
    return {};
  }

  Status AddGraph(std::string_view text) {
    const auto [first, rest] = SplitWord(text);
    const bool named = !first.empty() && first.find('=') == std::string_view::npos;
    const std::string name(named ? first : "net");
    const std::string_view settings = named ? rest : text;
    if (std::ranges::count(scenario_.graphs, name, &Graph::name) > 0)
      return Invalid("there is a graph '{}' already. Name this one, as in: graph eval nodes=20", name);
    if (Lowercase(settings).starts_with("file=")) {
      const auto file = std::filesystem::path(path_).parent_path() / Unquote(Trim(settings.substr(5)));
      STEPTAPE_ASSIGN(scenario_.graphs.emplace_back(), ReadGraph(name, file));
    } else {
      Network network;
      for (const std::string_view setting : Split(settings, " \t")) {
        if (!setting.empty()) STEPTAPE_TRY(Apply(setting, network));
      }
      scenario_.graphs.push_back(MakeNetwork(name, network));
    }
    nodes_ += std::ssize(scenario_.graphs.back().nodes);
    if (nodes_ > kMostNodes)
      return Invalid("that makes {} nodes, and the limit for all graphs is {}", nodes_, kMostNodes);
    for (const GraphNode& node : scenario_.graphs.back().nodes) {
      for (const Output& output : node.outputs) {
        if (output.elements() > kMostElements || output.shape.size() > kMaxDimensions)
          return Invalid("{} would have more than {} elements or {} dimensions", node.name, kMostElements,
                         kMaxDimensions);
      }
    }
    return {};
  }

  Status AddEvent(std::string_view text, size_t line) {
    STEPTAPE_ASSIGN(const ClauseText parts, SplitClause(text));
    if (std::ranges::count(Forms(), Lowercase(parts.word), &ClauseForm::word) == 0) {
      std::vector<std::string> words = {"seed", "steps", "step_seconds", "keep", "graph"};
      for (const ClauseForm& form : Forms()) words.emplace_back(form.word);
      return Invalid("a line cannot start with '{}'. It starts with one of {}", parts.word, Join(words, ", "));
    }
    if (scenario_.events.size() == kMostEvents) return Invalid("a scenario has at most {} events", kMostEvents);
    STEPTAPE_ASSIGN(Clause clause, ParseClause(text, Forms(), "event"));
    const auto type = static_cast<Type>(clause.form);
    if (type == Type::kExplode || type == Type::kVanish) {
      if (!clause.pattern) clause.pattern = *Selector::Parse("gradients");
    } else if (type == Type::kFreeze || type == Type::kUpdate) {
      if (!clause.pattern) clause.pattern = *Selector::Parse("parameters");
    }
    if (!clause.pattern) return Invalid("say where, as in: {} on net.layer1/add at 3", parts.word);
    const Event& event = scenario_.events.emplace_back(Event{type, clause.settings.empty() ? 0 : clause.settings[0],
                                                             clause.settings.size() > 1 && clause.settings[1] != 0,
                                                             *clause.pattern, clause.steps});
    checks_.emplace_back(line, [this, event] { return CheckPossible(event); });
    return {};
  }

  bool AnyOutput(const std::function<bool(const GraphNode&, uint32_t slot)>& is) const {
    for (const Graph& graph : scenario_.graphs) {
      for (const GraphNode& node : graph.nodes) {
        for (uint32_t slot = 0; slot < node.outputs.size(); ++slot) {
          if (is(node, slot)) return true;
        }
      }
    }
    return false;
  }

  Status CheckMatches(const Selector& pattern) const {
    if (AnyOutput([&](const GraphNode& node, uint32_t slot) { return pattern.Matches(node.name, slot, node.kind); }))
      return {};
    std::vector<std::string> names;
    for (const Graph& graph : scenario_.graphs)
      std::ranges::transform(graph.nodes, back_inserter(names), &GraphNode::name);
    return Invalid("no tensor matches '{}'.{}", pattern.text(), SuggestPattern(pattern.text(), names));
  }

  Status CheckPossible(const Event& event) const {
    if (Status matches = CheckMatches(event.pattern); !matches.ok()) {
      if (event.pattern.text() != "gradients") return matches;
      return Invalid("these graphs mark no tensor as a gradient. Say where, as in: on Gradients/*");
    }
    if (!AnyOutput([&](const GraphNode& node, uint32_t slot) { return event.Strikes(node, slot); })) {
      const char* need = event.type == Type::kOverflow ? "an op"
                         : event.type == Type::kNan || event.type == Type::kInf
                             ? "a tensor with elements whose dtype can hold it"
                         : event.type == Type::kFreeze || event.type == Type::kUpdate ? "a parameter"
                                                                                      : "a tensor with elements";
      return Invalid("it needs {}, and '{}' matches none", need, event.pattern.text());
    }
    if (!event.steps || event.steps->ContainsAnyOf(0, scenario_.steps - 1)) return {};
    if (!event.HappensIn(kInitialStep))
      return Invalid("it names none of the steps, which are 0 to {}", scenario_.steps - 1);
    const bool on_held =
        AnyOutput([&](const GraphNode& node, uint32_t slot) { return IsHeld(node.kind) && event.Strikes(node, slot); });
    if (on_held && event.type != Type::kFreeze && event.type != Type::kUpdate) return {};
    return Invalid("the initial state has only the values of parameters, so it cannot happen there");
  }

  Status CheckSize() const {
    std::vector<Selector> kept;
    kept.reserve(scenario_.keep.size());
    for (const std::string& pattern : scenario_.keep) kept.push_back(*Selector::Parse(pattern));
    double numbers = 0, bytes = 0;
    AnyOutput([&](const GraphNode& node, uint32_t slot) {
      const Output& output = node.outputs[slot];
      const auto elements = static_cast<double>(output.elements());
      const auto picks_it = [&](const Selector& pattern) { return pattern.Matches(node.name, slot, node.kind); };
      numbers += elements;
      bytes += kBytesPerSummary;
      if (std::ranges::any_of(kept, picks_it)) bytes += elements * static_cast<double>(ElementSize(output.dtype));
      return false;
    });
    if (numbers > kLargestStep)
      return Invalid("a step would have {:.0f} elements, and the limit is {:.0f}", numbers, kLargestStep);
    bytes *= static_cast<double>(scenario_.steps);
    if (bytes <= kLargestTrace) return {};
    return Invalid("the trace would take about {}, and the limit is {}. Take fewer steps or nodes, or write: keep none",
                   FormatByteSize(static_cast<uint64_t>(bytes)), FormatByteSize(static_cast<uint64_t>(kLargestTrace)));
  }

  const std::string& path_;
  Scenario scenario_;
  std::set<std::string> given_;
  int64_t nodes_ = 0;
  // By line. They wait for the whole file, whose lines may come in any order.
  std::vector<std::pair<size_t, std::function<Status()>>> checks_;
};

}  // namespace

bool Event::Strikes(const GraphNode& node, uint32_t slot) const {
  if (!pattern.Matches(node.name, slot, node.kind)) return false;
  if (type == Type::kOverflow) return !IsHeld(node.kind) && node.kind != Kind::kInput;
  const Output& output = node.outputs[slot];
  if (output.elements() == 0) return false;
  if (type == Type::kFreeze || type == Type::kUpdate) return IsHeld(node.kind);
  return type == Type::kNan ? HasNan(output.dtype) : type != Type::kInf || HasInfinity(output.dtype);
}

bool Event::HappensIn(int64_t step) const {
  return steps && !steps->is_all() ? steps->Contains(step) : step != kInitialStep;
}

Result<Scenario> ReadScenario(const std::string& path) { return Reader(path).Read(); }

std::string DescribeEvents() { return DescribeForms(Forms()); }

}  // namespace steptape::synth
