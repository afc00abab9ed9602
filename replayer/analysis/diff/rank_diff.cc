#include "replayer/analysis/diff/rank_diff.h"

#include <algorithm>
#include <deque>
#include <set>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/diff/cause.h"
#include "replayer/analysis/roles.h"
#include "replayer/trace/step_phrase.h"
#include "schema/implied.h"

namespace steptape {
namespace {

constexpr size_t kMostAlignments = 8;
constexpr size_t kMostNamesInNote = 3;

const KeyValues& EnvironmentOf(const Trace& trace, const Step& step) {
  static const KeyValues kNone;
  const SegmentInfo* info = trace.InfoOf(step);
  return info != nullptr ? info->environment : kNone;
}

std::string Listed(const std::set<std::string>& names) {
  std::vector<std::string> first(names.begin(),
                                 std::next(names.begin(), std::min(std::ssize(names), ptrdiff_t{kMostNamesInNote})));
  return Join(first, ", ") +
         (names.size() > first.size() ? fmt::format(" and {} more", names.size() - first.size()) : "");
}

// Compares one rank of two traces, or their whole tensors.
class RankDiff {
 public:
  RankDiff(Trace& a, Trace& b, const DiffOptions& options, DiffReport& report, bool of_stages)
      : a_(a), b_(b), options_(options), report_(report), of_stages_(of_stages) {}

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
    const std::optional<Divergence> found = Compare(*a, *b, settings, /*starting=*/true);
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
    std::optional<Divergence> found;
    if (last_compared_ != (*a)->facts.previous || last_compared_ != (*b)->facts.previous) {
      report_.environment = settings.Differences();
      const std::shared_ptr<const Step> a_before = a_.LoadPrevious(**a), b_before = b_.LoadPrevious(**b);
      start_is_compared_ = a_before != nullptr && b_before != nullptr;
      if (start_is_compared_) found = Compare(*a_before, *b_before, settings, /*starting=*/true);
    }
    if (!found) found = Compare(**a, **b, settings, /*starting=*/false);
    last_compared_ = number;
    start_is_compared_ = true;
    if (found) report_.first = found;
    return found.has_value();
  }

  // With `starting`, these are the steps before the two that are compared.
  std::optional<Divergence> Compare(const Step& a, const Step& b, const Settings& settings, bool starting) {
    const auto fits = [&](const Alignment& alignment) { return alignment.Fits(a, b); };
    if (const auto known = std::ranges::find_if(alignments_, fits); known != alignments_.end()) {
      const auto counts = std::tuple(report_.tensors, report_.undecided, report_.alike, earlier_difference_);
      std::optional<Divergence> found = CompareEntries(a, b, *known, settings, starting);
      if (!found || known->is_certain()) return found;
      // These results may pair the ops otherwise than an earlier step's did.
      std::tie(report_.tensors, report_.undecided, report_.alike, earlier_difference_) = counts;
      alignments_.erase(known);
    }
    if (alignments_.size() == kMostAlignments) alignments_.pop_front();
    const Alignment& alignment = alignments_.emplace_back(a, b, /*by_name=*/a_.is_whole());
    for (const bool in_a : {true, false}) {
      const Layout& layout = *(in_a ? a : b).layout;
      for (const Entry& entry : starting ? layout.held() : layout.entries()) {
        const bool alone = (in_a ? alignment.InB(entry) : alignment.InA(entry)) == nullptr;
        if (alone && !of_stages_ && (!a_.is_whole() || IsHeld(entry.node->kind)) && entry.node->outputs > 0 &&
            entry.node->kind != Kind::kBefore)
          (in_a ? only_a_ : only_b_).insert(entry.node->name);
      }
    }
    return CompareEntries(a, b, alignment, settings, starting);
  }

  bool IsWanted(const Trace& trace, const Tensor& tensor) const {
    return IsPicked(options_.include, options_.exclude, tensor) && (!a_.is_whole() || StandsForItsRun(trace, tensor));
  }

  // What each rank has for itself, such as its share of the batch, has no counterpart in a run that is sharded
  // otherwise.
  static bool StandsForItsRun(const Trace& trace, const Tensor& tensor) {
    const Node& node = tensor.node();
    const SegmentInfo* info = trace.InfoOf(tensor.step());
    const uint32_t ranks = info != nullptr && info->world_size > 0 ? info->world_size : trace.rank_count();
    if (ranks == 1 || (IsHeld(node.kind) && IsTrained(node))) return true;
    const Placement* placement = tensor.placement();
    return placement != nullptr && CollectiveOf(tensor.step(), tensor.entry()) == nullptr &&
           (node.kind != Kind::kOutput || placement->ranks().size() == ranks);
  }

  // Times and rates differ in every run, so a logged number counts only if it is a loss, asked for, or all there is.
  bool Counts(const Tensor& tensor) const {
    return tensor.node().kind != Kind::kLogged || !options_.include.empty() ||
           tensor.step().layout->stored_rows() == 0 || NamesALoss(tensor.node().name);
  }

  std::optional<Divergence> CompareEntries(const Step& a, const Step& b, const Alignment& alignment,
                                           const Settings& settings, bool starting) {
    if (auto unpaired = FindUnpaired(a, b, alignment, settings, /*parameters=*/true)) return unpaired;
    for (const Entry& entry : starting ? a.layout->held() : a.layout->entries()) {
      const Entry* other = alignment.InB(entry);
      for (uint32_t slot = 0; other != nullptr && slot < entry.node->outputs; ++slot) {
        const Tensor ours(a, starting ? a.layout->EndOf(entry) : entry, slot),
            theirs(b, starting ? b.layout->EndOf(*other) : *other, slot);
        const bool wanted = IsWanted(a_, ours) && IsWanted(b_, theirs),
                   readable = ours.summary() != nullptr && theirs.summary() != nullptr;
        report_.tensors += wanted && readable ? 1 : 0;
        if (readable && MayBeEqual(ours, theirs)) {
          if (wanted)
            report_.Undecided(fmt::format("{} in step {}: the statistics agree, and a dump has no more of it",
                                          ours.name(), FormatStep(a.number)));
          continue;
        }
        if (ours.Equals(theirs) || (!wanted && a_.is_whole())) continue;
        if (wanted && !readable) NoteUnreadable(ours, theirs);
        if (wanted && !Counts(ours)) uncounted_.insert(entry.node->name);
        if (!readable || !Counts(ours)) continue;
        const auto explain = [&] {
          return starting ? ExplainStart(ours, theirs)
                 : a_.is_whole()
                     ? ExplainResharded(ours, theirs)
                     : ExplainPair(ours, theirs, {alignment, settings, start_is_compared_ && !earlier_difference_});
        };
        std::optional<Closeness> closeness;
        if (wanted && AreApart(ours, theirs, closeness)) return Completed(explain(), ours, theirs, closeness);
        if (!earlier_difference_ && entry.node->kind != Kind::kLogged) earlier_difference_ = explain();
      }
    }
    if (auto unpaired = FindUnpaired(a, b, alignment, settings, /*parameters=*/false)) return unpaired;
    if (starting) return std::nullopt;
    if (auto written = CompareLaterWrites(a, b, alignment)) return written;
    return !options_.include.empty() || a_.is_whole() ? std::nullopt : ExplainEndings(a, b, alignment);
  }

  // A write that one run undoes again, as around an evaluation with other weights, makes no difference.
  std::optional<Divergence> CompareLaterWrites(const Step& a, const Step& b, const Alignment& alignment) {
    for (const Entry& entry : a.layout->held()) {
      const Entry* other = entry.node->kind == Kind::kParameter ? alignment.InB(entry) : nullptr;
      if (other == nullptr) continue;
      const Tensor ours(a, a.layout->EndOf(entry), 0), theirs(b, b.layout->EndOf(*other), 0);
      const bool is_written = &ours.entry() != &entry || &theirs.entry() != other;
      if (!is_written || ours.summary() == nullptr || theirs.summary() == nullptr || ours.Equals(theirs)) continue;
      std::optional<Closeness> closeness;
      if (IsWanted(a_, Tensor(a, entry, 0)) && AreApart(ours, theirs, closeness))
        return Completed(ExplainLaterWrite(ours, theirs), ours, theirs, closeness);
      if (!earlier_difference_) earlier_difference_ = ExplainLaterWrite(ours, theirs);
    }
    return std::nullopt;
  }

  // A dump shows its initial state only as far as ops read it.
  static bool MayLackHeld(const Step& step, const KeyValues& environment) {
    const bool imported = std::ranges::count(environment, kImportedKey, &KeyValues::value_type::first) > 0;
    return step.layout->held().empty() || !step.incomplete.empty() || (imported && step.number == kInitialStep);
  }

  // Among the parameters, or else among the optimizer's state.
  std::optional<Divergence> FindUnpaired(const Step& a, const Step& b, const Alignment& alignment,
                                         const Settings& settings, bool parameters) const {
    if (of_stages_ || MayLackHeld(a, settings.a) || MayLackHeld(b, settings.b) ||
        (!parameters && settings.Differ("torch.level")))
      return std::nullopt;
    for (const bool in_a : {false, true}) {
      for (const Entry& entry : (in_a ? a : b).layout->held()) {
        const Node& node = *entry.node;
        const bool looked_for =
            parameters ? node.kind == Kind::kParameter : node.kind == Kind::kState && node.phase == Phase::kOptimizer;
        const Tensor held(in_a ? a : b, entry, 0);
        if (looked_for && (in_a ? alignment.InB(entry) : alignment.InA(entry)) == nullptr &&
            IsWanted(in_a ? a_ : b_, held))
          return ExplainUnpaired(held, in_a, settings);
      }
    }
    return std::nullopt;
  }

  void NoteUnreadable(const Tensor& a, const Tensor& b) {
    // What has no defined contents cannot differ, and what both users left out is not asked about.
    if (a.summary() == b.summary() && (a.WasSkippedAs(Skip::kUndefined) || a.WasSkippedAs(Skip::kLeftOut))) {
      skipped_.insert(a.name());
    } else {
      report_.Undecided(fmt::format("{} in step {}: {}", a.name(), FormatStep(a.step().number),
                                    (a.summary() == nullptr ? a : b).WhyNotRecorded()));
    }
  }

  // For two whose bits differ.
  bool AreApart(const Tensor& a, const Tensor& b, std::optional<Closeness>& closeness) {
    if (!std::ranges::equal(a.shape(), b.shape()) || a.summary()->count != b.summary()->count) return true;
    const Result<Closeness> measured = MeasureCloseness(a, b, options_.tolerance.value_or(Tolerance{0.0, 0.0}));
    if (measured.ok()) closeness = *measured;
    if (!options_.tolerance || (measured.ok() && measured->mismatches > 0) || ProvenApart(a, b, *options_.tolerance))
      return true;
    if (!measured.ok()) {
      report_.alike += measured.error().code == ErrorCode::kNotRecorded ? 1 : 0;
      report_.Undecided("their bits differ, and " + measured.error().message);
    } else if (!report_.farthest || measured->max_abs_error > report_.farthest->second.max_abs_error) {
      report_.farthest = {b.place(), *measured};
    }
    return false;
  }

  Divergence Completed(Divergence found, const Tensor& a, const Tensor& b,
                       const std::optional<Closeness>& closeness) const {
    if (earlier_difference_ && found.cause == Cause::kState) found = Inherited(found, *earlier_difference_);
    found.closeness = closeness;
    found.tensors = {a.place(), b.place()};
    found.evidence = fmt::format("{} is {} in A, and {} in B.", b.name(), DescribeContents(a), DescribeContents(b));
    return found;
  }

  void AddNotes() {
    const auto note = [&](std::string text) {
      if (std::ranges::count(report_.notes, text) == 0) report_.notes.push_back(std::move(text));
    };
    for (const bool in_a : {true, false}) {
      std::vector<int64_t> own;
      std::ranges::set_difference((in_a ? a_ : b_).steps(), (in_a ? b_ : a_).steps(), std::back_inserter(own));
      std::erase_if(own, [&](int64_t step) { return !options_.steps.Contains(step); });
      if (!own.empty()) note(fmt::format("Only {} has {}.", in_a ? "A" : "B", NameSteps(FormatSteps(own))));
      const std::set<std::string>& ops = in_a ? only_a_ : only_b_;
      if (!ops.empty()) note(fmt::format("Only {} has these ops or tensors: {}.", in_a ? "A" : "B", Listed(ops)));
    }
    if (!skipped_.empty()) note(fmt::format("Neither run could read {}.", Listed(skipped_)));
    if (!uncounted_.empty())
      note(fmt::format("These logged values differ, and count only if --include names them: {}.", Listed(uncounted_)));
  }

  Trace &a_, &b_;
  const DiffOptions& options_;
  DiffReport& report_;
  bool of_stages_;
  std::deque<Alignment> alignments_;
  std::optional<int64_t> last_compared_;
  bool start_is_compared_ = false;
  std::optional<Divergence> earlier_difference_;  // The first that the tolerance or a pattern let pass.
  std::set<std::string> only_a_, only_b_, skipped_, uncounted_;
};

}  // namespace

Result<std::optional<int64_t>> DiffOneRank(Trace& a, Trace& b, const DiffOptions& options, int64_t last_step,
                                           bool of_stages, DiffReport& report) {
  return RankDiff(a, b, options, report, of_stages).Run(last_step);
}

}  // namespace steptape
