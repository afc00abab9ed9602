#include "replayer/analysis/diff/step_diff.h"

#include <algorithm>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/roles.h"
#include "schema/implied.h"

namespace steptape {
namespace {

constexpr size_t kMostAlignments = 8;
constexpr size_t kMostNamesInNote = 3;

std::string Listed(const std::set<std::string>& names) {
  std::vector<std::string> first(names.begin(),
                                 std::next(names.begin(), std::min(std::ssize(names), ptrdiff_t{kMostNamesInNote})));
  return Join(first, ", ") +
         (names.size() > first.size() ? fmt::format(" and {} more", names.size() - first.size()) : "");
}

// What each rank has for itself, such as its share of the batch, has no counterpart in a run that is sharded
// otherwise.
bool StandsForItsRun(const Trace& trace, const Tensor& tensor) {
  const Node& node = tensor.node();
  const SegmentInfo* info = trace.InfoOf(tensor.step());
  const uint32_t ranks = info != nullptr && info->world_size > 0 ? info->world_size : trace.rank_count();
  if (ranks == 1 || (IsHeld(node.kind) && IsTrained(node))) return true;
  const Placement* placement = tensor.placement();
  return placement != nullptr && CollectiveOf(tensor.step(), tensor.entry()) == nullptr &&
         (node.kind != Kind::kOutput || placement->ranks().size() == ranks);
}

// A dump shows its initial state only as far as ops read it.
bool MayLackHeld(const Step& step, const KeyValues& environment) {
  const bool imported = std::ranges::count(environment, kImportedKey, &KeyValues::value_type::first) > 0;
  return step.layout->held().empty() || !step.incomplete.empty() || (imported && step.number == kInitialStep);
}

}  // namespace

std::optional<Divergence> StepDiff::Compare(const Step& a, const Step& b, const Settings& settings, bool starting) {
  if (starting) passed_.error_of_held = 0;
  const auto fits = [&](const Alignment& alignment) { return alignment.Fits(a, b); };
  if (const auto known = std::ranges::find_if(alignments_, fits); known != alignments_.end()) {
    const auto counts = std::tuple(report_.tensors, report_.undecided, report_.alike, passed_);
    std::optional<Divergence> found = CompareEntries(a, b, *known, settings, starting);
    if (!found || known->is_certain()) return found;
    // These results may pair the ops otherwise than an earlier step's did.
    std::tie(report_.tensors, report_.undecided, report_.alike, passed_) = counts;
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

bool StepDiff::IsWanted(const Trace& trace, const Tensor& tensor) const {
  return IsPicked(options_.include, options_.exclude, tensor) && (!a_.is_whole() || StandsForItsRun(trace, tensor));
}

// Times and rates differ in every run, so a logged number counts only if it is a loss, asked for, or all there is.
bool StepDiff::Counts(const Tensor& tensor) const {
  return tensor.node().kind != Kind::kLogged || !options_.include.empty() || tensor.step().layout->stored_rows() == 0 ||
         NamesALoss(tensor.node().name);
}

std::optional<Divergence> StepDiff::CompareEntries(const Step& a, const Step& b, const Alignment& alignment,
                                                   const Settings& settings, bool starting) {
  by_rounding_.reset();
  std::optional<Divergence> found = WalkEntries(a, b, alignment, settings, starting);
  if (!by_rounding_) return found;
  if (!found || !found->closeness) return by_rounding_;
  found->message += fmt::format(" Before it, {} is not close either, but its error shows no jump above rounding.",
                                by_rounding_->tensors->second.tensor);  // NOLINT(bugprone-unchecked-optional-access)
  return found;
}

std::optional<Divergence> StepDiff::WalkEntries(const Step& a, const Step& b, const Alignment& alignment,
                                                const Settings& settings, bool starting) {
  if (auto unpaired = FindUnpaired(a, b, alignment, settings, /*parameters=*/true)) return unpaired;
  const std::optional<double> error_of_start = start_is_compared_ ? std::optional(passed_.error_of_held) : std::nullopt;
  for (const Entry& entry : starting ? a.layout->held() : a.layout->entries()) {
    const Entry* other = alignment.InB(entry);
    for (uint32_t slot = 0; other != nullptr && slot < entry.node->outputs; ++slot) {
      const Tensor ours(a, starting ? a.layout->EndOf(entry) : entry, slot),
          theirs(b, starting ? b.layout->EndOf(*other) : *other, slot);
      const bool wanted = IsWanted(a_, ours) && IsWanted(b_, theirs);
      if (!DifferInBits(ours, theirs, wanted)) continue;
      const auto explain = [&] {
        if (starting) return ExplainStart(ours, theirs);
        if (a_.is_whole()) return ExplainResharded(ours, theirs);
        return ExplainPair(ours, theirs,
                           {alignment, settings, start_is_compared_ && !passed_.cause,
                            /*by_size=*/options_.tolerance.has_value(), error_of_start});
      };
      if (auto found = Judge(ours, theirs, wanted, explain)) return found;
    }
  }
  if (auto unpaired = FindUnpaired(a, b, alignment, settings, /*parameters=*/false)) return unpaired;
  if (starting) return std::nullopt;
  if (auto written = CompareLaterWrites(a, b, alignment)) return written;
  return !options_.include.empty() || a_.is_whole() ? std::nullopt : ExplainEndings(a, b, alignment);
}

// It counts the pair, and notes why it cannot tell.
bool StepDiff::DifferInBits(const Tensor& a, const Tensor& b, bool wanted) {
  const bool readable = a.summary() != nullptr && b.summary() != nullptr;
  report_.tensors += wanted && readable ? 1 : 0;
  if (readable && MayBeEqual(a, b)) {
    if (wanted)
      report_.Undecided(fmt::format("{} in step {}: the statistics agree, and a dump has no more of it", a.name(),
                                    FormatStep(a.step().number)));
    return false;
  }
  if (a.Equals(b) || (!wanted && a_.is_whole())) return false;
  if (wanted && !readable) NoteUnreadable(a, b);
  if (wanted && !Counts(a)) uncounted_.insert(a.node().name);
  return readable && Counts(a);
}

// For two whose bits differ.
std::optional<Divergence> StepDiff::Judge(const Tensor& a, const Tensor& b, bool wanted,
                                          const std::function<Divergence()>& explain) {
  const Distance distance =
      wanted ? MeasureDistance(a, b, options_.tolerance) : Distance{.error = ErrorOfSummaries(a, b)};
  const bool is_jump = options_.tolerance && IsJump(passed_.error, distance.error, a, b);
  const auto explained = [&] {
    Divergence found = explain();
    if (!passed_.cause || found.cause != Cause::kState) return found;
    return is_jump ? AfterSmallerErrors(found, passed_.error) : Inherited(found, *passed_.cause);
  };
  const bool is_layer =
      a.node().kind == Kind::kOutput && a.node().phase == Phase::kForward && IsFloating(a.row().dtype);
  const bool is_rounding = options_.tolerance && !IsJump(passed_.rounding, distance.error, a, b);
  if (is_rounding) passed_.rounding = std::max(passed_.rounding, distance.error);
  if (!distance.is_apart) {
    report_.LetPass(b, distance);
  } else if (!by_rounding_ || (is_layer && distance.closeness && !is_rounding)) {
    Divergence found = explained();
    found.Show(a, b, distance.closeness);
    if (!is_layer || !distance.closeness || !is_rounding) return found;
    by_rounding_ = std::move(found);
  }
  if (a.node().kind == Kind::kLogged) return std::nullopt;
  if (!passed_.cause || is_jump) passed_.cause = explained();
  passed_.error = std::max(passed_.error, distance.error);
  if (IsHeld(a.node().kind)) passed_.error_of_held = std::max(passed_.error_of_held, distance.error);
  return std::nullopt;
}

Ranking StepDiff::Rank(const Step& a, const Step& b) const {
  const Alignment alignment(a, b, /*by_name=*/a_.is_whole());
  Ranking ranking;
  for (const Entry& entry : a.layout->entries()) {
    const Entry* other = alignment.InB(entry);
    for (uint32_t slot = 0; other != nullptr && slot < entry.node->outputs; ++slot) {
      const Tensor ours(a, entry, slot), theirs(b, *other, slot);
      if (ours.summary() == nullptr || theirs.summary() == nullptr || ours.Equals(theirs) || MayBeEqual(ours, theirs) ||
          !IsWanted(a_, ours) || !IsWanted(b_, theirs) || !Counts(ours))
        continue;
      if (const Distance distance = MeasureDistance(ours, theirs, options_.tolerance); distance.is_apart)
        ranking.Add(theirs, distance);
    }
  }
  return ranking;
}

// A write that one run undoes again, as around an evaluation with other weights, makes no difference.
std::optional<Divergence> StepDiff::CompareLaterWrites(const Step& a, const Step& b, const Alignment& alignment) {
  for (const Entry& entry : a.layout->held()) {
    const Entry* other = entry.node->kind == Kind::kParameter ? alignment.InB(entry) : nullptr;
    if (other == nullptr) continue;
    const Tensor ours(a, a.layout->EndOf(entry), 0), theirs(b, b.layout->EndOf(*other), 0);
    const bool is_written = &ours.entry() != &entry || &theirs.entry() != other;
    if (!is_written || ours.summary() == nullptr || theirs.summary() == nullptr || ours.Equals(theirs)) continue;
    const auto explain = [&] { return ExplainLaterWrite(ours, theirs); };
    if (auto found = Judge(ours, theirs, IsWanted(a_, Tensor(a, entry, 0)), explain)) return found;
  }
  return std::nullopt;
}

// Among the parameters, or else among the optimizer's state.
std::optional<Divergence> StepDiff::FindUnpaired(const Step& a, const Step& b, const Alignment& alignment,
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

void StepDiff::NoteUnreadable(const Tensor& a, const Tensor& b) {
  // What has no defined contents cannot differ, and what both users left out is not asked about.
  if (a.summary() == b.summary() && (a.WasSkippedAs(Skip::kUndefined) || a.WasSkippedAs(Skip::kLeftOut))) {
    skipped_.insert(a.name());
  } else {
    report_.Undecided(fmt::format("{} in step {}: {}", a.name(), FormatStep(a.step().number),
                                  (a.summary() == nullptr ? a : b).WhyNotRecorded()));
  }
}

void StepDiff::AddNotes() {
  if (!only_a_.empty()) report_.Note(fmt::format("Only A has these ops or tensors: {}.", Listed(only_a_)));
  if (!only_b_.empty()) report_.Note(fmt::format("Only B has these ops or tensors: {}.", Listed(only_b_)));
  if (!skipped_.empty()) report_.Note(fmt::format("Neither run could read {}.", Listed(skipped_)));
  if (!uncounted_.empty())
    report_.Note(
        fmt::format("These logged values differ, and count only if --include names them: {}.", Listed(uncounted_)));
}

}  // namespace steptape
