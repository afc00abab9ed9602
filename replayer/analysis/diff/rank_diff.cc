#include "replayer/analysis/diff/rank_diff.h"

#include <algorithm>

#include "core/errors.h"
#include "replayer/analysis/diff/step_diff.h"
#include "replayer/analysis/diff/two_programs.h"
#include "replayer/analysis/matching/kinship.h"
#include "replayer/analysis/roles.h"
#include "replayer/trace/step_phrase.h"

namespace steptape {
namespace {

const KeyValues& EnvironmentOf(const Trace& trace, const Step& step) {
  static const KeyValues kNone;
  const SegmentInfo* info = trace.InfoOf(step);
  return info != nullptr ? info->environment : kNone;
}

// Walks the steps of one rank of two traces, or of their whole tensors.
class RankDiff {
 public:
  RankDiff(Trace& a, Trace& b, const DiffOptions& options, DiffReport& report, bool of_stages)
      : a_(a), b_(b), options_(options), report_(report), steps_(a, b, options, report, of_stages) {}

  // Up to `last_step`. Returns the step in which it found the divergence, if it did.
  Result<std::optional<int64_t>> Run(int64_t last_step) {
    if (options_.steps.text() == FormatStep(kInitialStep)) return CompareInitialStates();
    std::vector<int64_t> shared;
    std::ranges::set_intersection(a_.steps(), b_.steps(), std::back_inserter(shared));
    std::erase_if(shared, [&](int64_t step) { return !options_.steps.Contains(step); });
    if (shared.empty()) {
      return MakeError(ErrorCode::kNotRecorded, "there is no step to compare. '{}' has {}, and '{}' has {}", a_.path(),
                       a_.steps().empty() ? "none" : NameSteps(FormatSteps(a_.steps())), b_.path(),
                       FormatSteps(b_.steps()));
    }
    if (const std::string missing = options_.steps.MissingFrom(shared); !missing.empty())
      report_.Undecided("the runs do not both have " + NameSteps(missing));
    for (const Trace* trace : {&a_, &b_}) {
      if (!trace->gaps().empty()) report_.Undecided(trace->gaps().front().Describe());
    }
    std::optional<int64_t> diverged;
    for (size_t i = 0; i < shared.size() && shared[i] <= last_step && !diverged; ++i) {
      if (options_.progress) options_.progress(i, shared.size());
      if (CompareStep(shared[i])) diverged = shared[i];
    }
    AddNotes();
    return diverged;
  }

 private:
  Result<std::optional<int64_t>> CompareInitialStates() {
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> a, a_.Load(kInitialStep));
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> b, b_.Load(kInitialStep));
    const Settings settings = {EnvironmentOf(a_, *a), EnvironmentOf(b_, *b)};
    report_.environment = settings.Differences();
    std::optional<Divergence> found = steps_.Compare(*a, *b, settings, /*starting=*/true);
    if (found && options_.tolerance) found->ranking = steps_.Rank(*a, *b);
    if (found) report_.first = found;
    AddNotes();
    return found ? std::optional(kInitialStep) : std::nullopt;
  }

  bool CompareStep(int64_t number) {
    const Result<std::shared_ptr<const Step>> a = a_.Load(number), b = b_.Load(number);
    if (!a.ok() || !b.ok()) {
      report_.Undecided((a.ok() ? b : a).error().message);
      return false;
    }
    ++report_.steps;
    for (const Step* step : {a->get(), b->get()}) {
      if (!step->incomplete.empty())
        report_.Undecided(fmt::format("part of step {} is missing: {}", number, step->incomplete));
    }
    const Settings settings = {EnvironmentOf(a_, **a), EnvironmentOf(b_, **b)};
    const bool follows_last = last_compared_ == (*a)->facts.previous && last_compared_ == (*b)->facts.previous;
    const bool two_programs = HaveTwoPrograms(**a, **b);
    if (!follows_last) report_.environment = settings.Differences();
    const auto with_start = [&](Trace& trace, const std::shared_ptr<const Step>& step) {
      return StepWithStart{step, !follows_last || two_programs ? trace.LoadPrevious(*step) : nullptr};
    };
    const StepWithStart ours = with_start(a_, *a), theirs = with_start(b_, *b);
    const std::optional<Divergence> found = two_programs
                                                ? DiffTwoPrograms(ours, theirs, has_trained_, options_, report_)
                                                : CompareOneProgram(ours, theirs, settings, follows_last);
    has_trained_ |= two_programs && (Trains(**a) || Trains(**b));
    last_compared_ = number;
    if (found) report_.first = found;
    return found.has_value();
  }

  std::optional<Divergence> CompareOneProgram(const StepWithStart& a, const StepWithStart& b, const Settings& settings,
                                              bool follows_last) {
    std::optional<Divergence> found;
    const bool has_start = a.before != nullptr && b.before != nullptr;
    steps_.set_start_is_compared(follows_last || has_start);
    if (!follows_last && has_start) found = steps_.Compare(*a.before, *b.before, settings, /*starting=*/true);
    if (!found) found = steps_.Compare(*a.step, *b.step, settings, /*starting=*/false);
    if (found && options_.tolerance) found->ranking = steps_.Rank(*a.step, *b.step);
    return found;
  }

  bool HaveTwoPrograms(const Step& a, const Step& b) {
    if (a_.is_whole() || (a.layout == of_one_program_.first && b.layout == of_one_program_.second)) return false;
    if (KinshipOf(*a.layout, *b.layout) != Kinship::kOneProgram) return AreTwoPrograms(a, b, options_);
    of_one_program_ = {a.layout, b.layout};
    return false;
  }

  void AddNotes() {
    for (const bool in_a : {true, false}) {
      std::vector<int64_t> own;
      std::ranges::set_difference((in_a ? a_ : b_).steps(), (in_a ? b_ : a_).steps(), std::back_inserter(own));
      std::erase_if(own, [&](int64_t step) { return !options_.steps.Contains(step); });
      if (!own.empty()) report_.Note(fmt::format("Only {} has {}.", in_a ? "A" : "B", NameSteps(FormatSteps(own))));
    }
    steps_.AddNotes();
  }

  Trace &a_, &b_;
  const DiffOptions& options_;
  DiffReport& report_;
  StepDiff steps_;
  std::optional<int64_t> last_compared_;
  bool has_trained_ = false;                                                                // As two programs.
  std::pair<std::shared_ptr<const Layout>, std::shared_ptr<const Layout>> of_one_program_;  // The last that were.
};

}  // namespace

Result<std::optional<int64_t>> DiffOneRank(Trace& a, Trace& b, const DiffOptions& options, int64_t last_step,
                                           bool of_stages, DiffReport& report) {
  return RankDiff(a, b, options, report, of_stages).Run(last_step);
}

}  // namespace steptape
