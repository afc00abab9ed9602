// Decides which ranks of two runs are compared with which.
#include "replayer/analysis/diff/diff.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/diff/rank_diff.h"
#include "replayer/analysis/roles.h"

namespace steptape {
namespace {

using Names = std::set<std::string>;
using RankPair = std::pair<uint32_t, uint32_t>;

// The names of a rank's parameters. With `cuts`, only of those that are cut, each with how.
Names ParametersOf(Trace& trace, bool cuts) {
  Names names;
  trace.FindStep([&](const Step& step) {
    for (const Entry& entry : step.layout->held()) {
      const Tensor held(step, entry, 0);
      if (entry.node->kind == Kind::kParameter && (!cuts || held.is_part()))
        names.insert(entry.node->name + (cuts ? " " + held.placement()->text() : ""));
    }
    return !step.layout->held().empty();
  });
  return names;
}

// One of the two runs.
struct Run {
  Trace trace;

  const Roster& roster() const { return trace.roster(); }

  size_t size() const { return roster().ranks.size() + roster().missing.size(); }
  Result<Trace> OfRank(uint32_t rank) const { return rank == trace.rank() ? trace : trace.OpenPeer(rank); }

  // The sets of parameters that its ranks have, each with the lowest such rank. A pipeline has several.
  std::map<Names, uint32_t> Stages() const {
    std::map<Names, uint32_t> stages;
    for (const uint32_t rank : roster().ranks) {
      if (Result<Trace> own = OfRank(rank); own.ok()) stages.emplace(ParametersOf(*own, /*cuts=*/false), rank);
    }
    if (stages.size() > 1) stages.erase(Names());
    return stages;
  }

  bool Has(const Selector& pattern) const {
    return std::ranges::any_of(roster().ranks, [&](uint32_t rank) {
      Result<Trace> own = OfRank(rank);
      return own.ok() && own->Has(pattern);
    });
  }
};

Status ValidateOptions(Run& a, Run& b, const DiffOptions& options) {
  const Tolerance tolerance = options.tolerance.value_or(Tolerance());
  for (const double bound : {tolerance.rtol.value_or(0), tolerance.atol.value_or(0)}) {
    if (!std::isfinite(bound) || bound < 0) return Invalid("a tolerance is {}, and must be a number from 0 on", bound);
  }
  for (const Selector& selector : options.include) {
    for (Run* run : {&a, &b}) {
      if (!run->Has(selector)) return run->trace.UnknownName(selector.text());
    }
  }
  return {};
}

bool CameFromOtherRanks(Trace& trace, const Place& place) {
  const std::optional<OwnedTensor> found = trace.LoadTensor(place);
  return found && (IsReceived(found->tensor) || IsHeld(found->tensor.node().kind));
}

// Keeps the earliest divergence. Within a step, one that a rank made goes before one that may have been sent to it.
Status ComparePairs(const Run& a, const Run& b, const std::vector<RankPair>& pairs, bool wholes, bool of_stages,
                    const DiffOptions& options, DiffReport& report) {
  int64_t last_step = std::numeric_limits<int64_t>::max();
  std::optional<Error> first_error;
  uint64_t most_steps = 0;
  for (const RankPair& pair : pairs) {
    const auto compare = [&]() -> Status {
      STEPTAPE_ASSIGN(Trace ours, a.OfRank(pair.first));
      STEPTAPE_ASSIGN(Trace theirs, b.OfRank(pair.second));
      if (wholes) ours.BeginJoining();
      if (wholes) theirs.BeginJoining();
      const std::optional<Divergence> earlier = report.first;
      STEPTAPE_ASSIGN(const std::optional<int64_t> step,
                      DiffOneRank(ours, theirs, options, last_step, of_stages, report));
      if (!step || !report.first) return {};
      const bool received = report.first->b && CameFromOtherRanks(theirs, *report.first->b);
      if (received && earlier && *step == last_step) report.first = earlier;
      last_step = received ? *step : *step - 1;
      return {};
    };
    report.steps = 0;
    if (const Status compared = compare(); !compared.ok()) {
      if (!first_error) first_error = compared.error();
      report.Undecided(fmt::format("on rank {} {}", pair.second, compared.error().message));
    }
    most_steps = std::max<uint64_t>(most_steps, report.steps);
  }
  report.steps = most_steps;
  return first_error && report.tensors == 0 && !report.first ? *first_error : Status();
}

Status CompareWholes(const Run& a, const Run& b, const DiffOptions& options, DiffReport& report) {
  report.notes.push_back(
      fmt::format("A has {} and B has {}, sharded differently, so only whole tensors are compared: "
                  "parameters, optimizer state, and what has a placement.",
                  Counted(a.size(), "rank"), b.size()));
  const std::map<Names, uint32_t> stages_a = a.Stages(), stages_b = b.Stages();
  if (stages_a.size() <= 1 && stages_b.size() <= 1)
    return ComparePairs(a, b, {{a.trace.rank(), b.trace.rank()}}, /*wholes=*/true, /*of_stages=*/false, options,
                        report);
  std::vector<RankPair> pairs;
  Names all, paired;
  for (const auto& [ours, our_rank] : stages_a) {
    for (const auto& [theirs, their_rank] : stages_b) {
      Names shared;
      std::ranges::set_intersection(ours, theirs, std::inserter(shared, shared.end()));
      std::ranges::set_union(ours, theirs, std::inserter(all, all.end()));
      if (!shared.empty()) pairs.emplace_back(our_rank, their_rank);
      paired.merge(shared);
    }
  }
  for (const std::string& name : all) {
    if (!paired.contains(name)) report.Undecided(fmt::format("only one run has a parameter {}", name));
  }
  std::ranges::sort(pairs);
  return ComparePairs(a, b, pairs, /*wholes=*/true, /*of_stages=*/true, options, report);
}

Status CompareRankByRank(const Run& a, const Run& b, const DiffOptions& options, DiffReport& report) {
  std::vector<RankPair> pairs;
  for (const uint32_t rank : a.roster().ranks) {
    if (std::ranges::binary_search(b.roster().ranks, rank)) pairs.emplace_back(rank, rank);
  }
  if (pairs.empty()) pairs.emplace_back(a.trace.rank(), b.trace.rank());
  return ComparePairs(a, b, pairs, /*wholes=*/false, /*of_stages=*/false, options, report);
}

}  // namespace

Result<std::vector<Selector>> ParseSelectors(const std::vector<std::string>& patterns) {
  std::vector<Selector> selectors;
  for (const std::string& pattern : patterns) {
    STEPTAPE_ASSIGN(Selector selector, Selector::Parse(pattern));
    selectors.push_back(std::move(selector));
  }
  return selectors;
}

bool IsPicked(const std::vector<Selector>& include, const std::vector<Selector>& exclude, const Tensor& tensor) {
  const auto matches = [&](const Selector& selector) {
    return selector.Matches(tensor.node().name, tensor.slot(), tensor.node().kind);
  };
  return (include.empty() || std::ranges::any_of(include, matches)) && std::ranges::none_of(exclude, matches);
}

Result<DiffReport> Diff(const std::string& a_path, const std::string& b_path, const DiffOptions& options) {
  STEPTAPE_ASSIGN(Trace a_trace, Trace::Open(a_path, options.a));
  STEPTAPE_ASSIGN(Trace b_trace, Trace::Open(b_path, options.b));
  Run a = {std::move(a_trace)}, b = {std::move(b_trace)};
  STEPTAPE_TRY(ValidateOptions(a, b, options));
  DiffReport report;
  for (const Run* run : {&a, &b}) {
    std::vector<std::string> problems = run->roster().Problems();
    if (!(run == &a ? options.a : options.b).rank)
      std::ranges::copy(run->trace.left_out(), std::back_inserter(problems));
    for (const std::string& problem : problems)
      report.Undecided(fmt::format("in {}, {}", run == &a ? "A" : "B", problem));
  }
  const bool resharded =
      !options.a.rank && !options.b.rank &&
      (a.size() != b.size() || ParametersOf(a.trace, /*cuts=*/true) != ParametersOf(b.trace, /*cuts=*/true));
  STEPTAPE_TRY(resharded ? CompareWholes(a, b, options, report) : CompareRankByRank(a, b, options, report));
  if (report.tensors == 0 && !report.first) report.Undecided("the runs have no tensor in common");
  if (report.first && options.tolerance && !resharded && report.first->cause != Cause::kInput &&
      report.first->cause != Cause::kRng) {
    report.Note("A tolerance cannot tell rounding from a bug. steptape compare can, if both traces are rerunnable.");
  }
  return report;
}

}  // namespace steptape
