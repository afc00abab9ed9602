#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "replayer/analysis/check/check.h"
#include "replayer/analysis/diff/diff.h"
#include "replayer/analysis/findings/table.h"
#include "replayer/analysis/why/why.h"
#include "replayer/trace/source_phrase.h"
#include "tools/present/words.h"

namespace steptape {
namespace {

std::string Describe(const Closeness& c) {
  const std::string bounds =
      c.rtol + c.atol > 0 ? fmt::format(" by more than rtol {:g} and atol {:g}", c.rtol, c.atol) : "";
  return fmt::format("{} of {} differ{}. The largest error is {:.3g}, or relatively {:.3g}, and the cosine is {:.9g}.",
                     c.mismatches, Counted(c.count, "number"), bounds, c.max_abs_error, c.max_rel_error, c.cosine);
}

void AddDivergence(const Divergence& found, std::vector<std::string>& sentences) {
  const Place& place = found.place();
  if (!found.outliers.empty()) {
    sentences.push_back(
        fmt::format("{}: {} {} {}.", found.by_majority ? "Outvoted" : "There is no majority", found.outliers.Describe(),
                    found.by_majority ? "against" : "did not get the result of", found.agreeing.Describe()));
  } else if (found.a && found.b && (found.a->tensor != place.tensor || found.a->source != place.source)) {
    sentences.push_back(fmt::format("In A that is {}{}", found.a->tensor, ShortSource(", at ", found.a->source)));
  }
  sentences.push_back(found.message);
  if (!found.evidence.empty()) sentences.push_back(found.evidence);
  if (found.closeness) sentences.push_back(Describe(*found.closeness));
}

// Of a run of ops in one phase and rank.
bool IsAtAnEnd(const std::vector<Link>& chain, size_t i) {
  if (i < 2 || i + 3 >= chain.size() || chain[i].kind != Kind::kOutput) return true;
  const auto is_like = [&](const Link& other) {
    return other.kind == Kind::kOutput && other.place.phase == chain[i].place.phase &&
           other.place.rank == chain[i].place.rank;
  };
  return !is_like(chain[i - 1]) || !is_like(chain[i + 1]);
}

}  // namespace

std::string DescribeWhen(const Place& place, int64_t when, const CheckReport& report) {
  return (place.step == kInitialStep ? fmt::format("the state before step {}", when) : fmt::format("step {}", when)) +
         (report.has_several_attempts() ? fmt::format(" of attempt {}", place.attempt) : "") +
         (report.ranks.size() > 1 && !place.whole ? fmt::format(" on rank {}", place.rank) : "");
}

std::string Describe(const NotRecorded& missing, const CheckReport& report) {
  std::vector<std::string> where;
  if (report.ranks.size() > 1 && missing.rank != kAllRanks) where.push_back(fmt::format("rank {}", missing.rank));
  if (missing.rule)
    where.push_back(fmt::format("{}{}{}", Name(report.rules[*missing.rule].evaluator.condition()),
                                missing.tensor.empty() ? "" : " on ", missing.tensor));
  if (!missing.rule && !missing.tensor.empty()) where.push_back(missing.tensor + " and any like it");
  if (missing.first_step)
    where.push_back(fmt::format("step {}{}", FormatStep(*missing.first_step),
                                missing.steps > 1 ? fmt::format(" and {} more", missing.steps - 1) : ""));
  return fmt::format("{}{}{}", Join(where, ", "), where.empty() ? "" : ": ", missing.reason);
}

std::string DescribeEarlierJobs(const CheckReport& report, const std::string& path) {
  const auto& [count, latest_attempt] = report.earlier_jobs;
  if (count == 0) return "";
  return fmt::format("The folder also holds {}, which {} not judged here. To check {}: steptape check {} --attempt {}",
                     Counted(count, "earlier job"), count == 1 ? "is" : "are", count == 1 ? "it" : "the latest",
                     ShellQuoted(path), latest_attempt.value_or(0));
}

std::string Headline(const Diagnosis& found, const CheckReport& report, bool first) {
  const Place& place = found.place;
  const bool before_steps = found.symptom == Symptom::kException && place.step == kInitialStep;
  return fmt::format("{} {} {}{}{}{}.", first ? "Found" : "Also", Title(found.symptom),
                     before_steps ? "before the first step" : "in " + DescribeWhen(place, found.when, report),
                     place.tensor.empty() ? "" : ", in ", place.tensor,
                     place.call > 0 ? fmt::format(" (call {})", place.call) : "");
}

std::string Headline(const CheckReport& report) {
  if (!report.diagnoses.empty()) return Headline(report.diagnoses.front(), report, /*first=*/true);
  const std::string hits = Counted(report.hit_count(), "hit"),
                    steps = Counted(report.steps_checked + report.steps_replaced, "step");
  if (!report.hits.empty()) {
    const Finding& first = report.hits.front();
    return fmt::format("Found {}. The first is in {}, in {}: {}.", hits, DescribeWhen(first.place, first.when, report),
                       first.place.tensor, DescribeHit(report.rules[first.rule], first.verdict, first.summary));
  }
  if (report.hit_count() > 0) return fmt::format("Found {} in {}.", hits, steps);
  return fmt::format("No {} in {}{}{}.", report.rules.empty() ? "findings" : "hits", steps,
                     report.ranks.size() > 1 ? " over " + Counted(report.ranks.size(), "rank") : "",
                     report.not_recorded.empty() ? "" : ", but not everything was recorded");
}

std::string Headline(const Explanation& found) {
  if (found.chain.empty()) return found.message;
  std::string what = found.symptom == "nan" ? "NaN" : found.symptom == "inf" ? "Inf" : found.symptom;
  std::ranges::replace(what, '_', ' ');
  const Place& origin = found.chain.back().place;
  const std::string attempt = found.several_attempts ? fmt::format(", in attempt {}", origin.attempt) : "";
  const auto kind = std::ranges::find(FindingKinds(), found.symptom, &FindingKind::name);
  if (!FollowsAValue(found) && kind != FindingKinds().end() && kind->symptom != Symptom::kException)
    return fmt::format("Found {} in {}{}.", kind->title, DescribeWhere(origin, found.several_ranks), attempt);
  const bool is_plural = found.symptom == Name(Symptom::kExplodingGradients);
  return fmt::format("The {} {} {}{}.", what,
                     found.symptom == "exception" ? "was raised in"
                     : found.outside == Explanation::Outside::kNo
                         ? (is_plural ? "were born in" : "was born in")
                         : (is_plural ? "enter the trace in" : "enters the trace in"),
                     DescribeWhere(origin, found.several_ranks), attempt);
}

bool IsTelling(const std::vector<Link>& chain, size_t i) {
  return IsAtAnEnd(chain, i) || (IsAtAnEnd(chain, i - 1) && IsAtAnEnd(chain, i + 1));
}

std::string Headline(const DiffReport& report, bool of_ranks) {
  if (const std::optional<Divergence>& found = report.first) {
    const bool with_rank = found->by_majority || (found->place().rank > 0 && found->outliers.empty());
    return fmt::format("The {} diverge in {}. Cause: {}.", found->outliers.empty() ? "runs" : "ranks",
                       DescribeWhere(found->place(), with_rank), Name(found->cause));
  }
  return fmt::format("{}: {} in {}.",
                     report.undecided > 0 ? "No divergence is proven"
                     : of_ranks           ? "The ranks agree, bit for bit"
                     : report.farthest    ? "The runs are close"
                                          : "The runs are equal, bit for bit",
                     Counted(report.tensors, "tensor"), Counted(report.steps, "step"));
}

std::vector<std::string> Details(const DiffReport& report) {
  std::vector<std::string> sentences;
  if (report.first) {
    AddDivergence(*report.first, sentences);
  } else if (report.farthest) {
    sentences.push_back(fmt::format("The farthest apart is {}. {}", DescribeWhere(report.farthest->first, false),
                                    Describe(report.farthest->second)));
  }
  if (report.undecided > 0) {
    sentences.push_back(fmt::format("{} could not be compared{}. First: {}", Counted(report.undecided, "item"),
                                    report.first ? " before that" : "", report.why_undecided));
  }
  sentences.insert(sentences.end(), report.notes.begin(), report.notes.end());
  return sentences;
}

}  // namespace steptape
