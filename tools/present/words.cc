#include "tools/present/words.h"

#include <fmt/format.h>

#include <cctype>
#include <cmath>

#include "core/text.h"
#include "core/watch/rule.h"
#include "replayer/analysis/findings/exception.h"
#include "replayer/ranks/job.h"
#include "replayer/trace/source_phrase.h"
#include "schema/fused_ops.h"

namespace steptape {
namespace {

std::string Sentence(std::string text) {
  text[0] = static_cast<char>(std::toupper(text[0]));
  return text + ".";
}

}  // namespace

std::string FormatNumber(double value) { return std::isnan(value) ? "nan" : fmt::format("{:.6g}", value); }

std::string FormatStatistic(const Summary& summary, double value) {
  return summary.unknown != 0 && std::isnan(value) ? "?" : FormatNumber(value);
}

std::string DescribeWhere(const Place& place, bool with_rank) {
  return fmt::format(
      "{}{}{}{}{}", place.step == kInitialStep ? "the initial state" : fmt::format("step {}", place.step),
      with_rank && !place.whole ? fmt::format(" on rank {}", place.rank) : "", place.tensor.empty() ? "" : ", in ",
      place.tensor, place.call > 0 ? fmt::format(" (call {})", place.call) : "");
}

std::string DescribeOp(const Place& place) {
  if (place.op_type.empty() && place.source.empty()) return "";
  if (place.tensor.empty()) return ShortSource("at ", place.source);  // No op was running.
  return fmt::format("{}{}{}", place.op_type.empty() ? "" : place.op_type + ", ",
                     IsSidePass(place.graph) ? place.graph + " pass" : std::string(Name(place.phase)) + " phase",
                     ShortSource(", at ", place.source));
}

// Like "abs, log in blocks.1; add in blocks".
static std::string ListFusedOps(std::string_view fused) {
  constexpr size_t kMostListed = 12;
  const std::vector<FusedOp> ops = FusedOps(fused);
  const size_t listed = std::min(ops.size(), kMostListed);
  std::string text;
  for (size_t i = 0; i < listed; ++i) {
    const bool ends_module = i + 1 == listed || ops[i + 1].scope != ops[i].scope;
    text += ops[i].type;
    if (ends_module && !ops[i].scope.empty()) text += fmt::format(" in {}", ops[i].scope);
    if (i + 1 < listed) text += ends_module ? "; " : ", ";
  }
  return ops.size() > listed ? fmt::format("{}; and {} more", text, ops.size() - listed) : text;
}

std::vector<std::string> DescribeOpWithCode(const Place& place) {
  std::vector<std::string> lines;
  const auto& [text, user_source, user_text, fused] = place.lines;
  if (std::string op = DescribeOp(place); !op.empty()) lines.push_back(std::move(op));
  if (!text.empty()) lines.push_back("  " + text);
  if (!user_source.empty() && user_source != place.source) {
    lines.push_back("called from " + user_source);
    if (!user_text.empty()) lines.push_back("  " + user_text);
  }
  if (!fused.empty()) lines.push_back("in a kernel that fuses " + ListFusedOps(fused));
  const auto is_elsewhere = [&](const FusedOp& op) { return op.source != place.source || op.scope != place.scope; };
  if (std::ranges::any_of(FusedOps(fused), is_elsewhere))
    lines.emplace_back(
        "The kernel spans several lines, and this one is a guess. why --recompute finds the exact line.");
  return lines;
}

std::string Brief(const Tensor& tensor) {
  const Summary* summary = tensor.summary();
  if (summary == nullptr) return "not recorded: " + tensor.WhyNotRecorded();
  const std::string_view dtype = Name(tensor.row().dtype);
  const std::string non_finite = DescribeNonFinite(*summary);
  if (tensor.shape().empty() && summary->count == 1)
    return fmt::format("{} {}", dtype, non_finite.empty() ? FormatNumber(summary->max) : non_finite.substr(2));
  std::string text = fmt::format("{} {}", dtype, FormatShape(tensor.shape()));
  if (!non_finite.empty()) text += ", " + non_finite;
  if (summary->finite() == 0) return text;
  return fmt::format("{}, {} to {}, mean {}", text, FormatStatistic(*summary, summary->min),
                     FormatStatistic(*summary, summary->max), FormatStatistic(*summary, summary->mean));
}

std::string DescribeHit(const Rule& rule, const Verdict& verdict, const Summary& summary) {
  const Condition condition = rule.evaluator.condition();
  const std::string non_finite = DescribeNonFinite(summary);
  if (condition == Condition::kOverflow) return "the device reported an overflow";
  if (summary.count == 0 && (condition == Condition::kNan || condition == Condition::kInf))
    return "from the roll-up of an evicted step";
  if (verdict.error_code == kErrorNoPrevious) return "no previous value to compare with";
  if (!non_finite.empty() && !(condition == Condition::kNotChanged && verdict.hit)) {
    return fmt::format("{}{} of {}", verdict.error_code != 0 ? "cannot be evaluated, with " : "", non_finite,
                       Counted(summary.count, "number"));
  }
  std::vector<std::string> parts;
  const std::vector<Parameter>& parameters = rule.evaluator.parameters();
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!verdict.parameters.at(i).hit) continue;
    const std::string_view name = IsSingleComparison(condition) ? Name(condition) : parameters[i].name;
    parts.push_back(fmt::format("{} {} {} {}", name.substr(0, name.rfind('_')),
                                FormatNumber(verdict.parameters.at(i).actual_value),
                                name.ends_with("gt")   ? ">"
                                : name.ends_with("lt") ? "<"
                                                       : ">=",
                                FormatNumber(parameters[i].value)));
  }
  return parts.empty() ? "unchanged" : Join(parts, ", ");
}

std::string ElementText(const ElementReader::Element& element) {
  if (const auto* z = std::get_if<ElementReader::Complex>(&element))
    return FormatNumber(z->real) + (z->imaginary < 0 ? "" : "+") + FormatNumber(z->imaginary) + "j";
  if (const auto* both = std::get_if<ElementReader::Packed>(&element))
    return FormatNumber(both->first) + "|" + FormatNumber(both->second);
  if (const auto* number = std::get_if<double>(&element)) return FormatNumber(*number);
  if (const auto* flag = std::get_if<bool>(&element)) return *flag ? "true" : "false";
  const auto* integer = std::get_if<int64_t>(&element);
  return integer != nullptr ? std::to_string(*integer) : std::to_string(std::get<uint64_t>(element));
}

RankState StateOf(Trace& trace) {
  const auto last = trace.Load(trace.steps().empty() ? kInitialStep : trace.steps().back());
  return StateOf(trace.attempts().back(), last.ok() && (*last)->facts.interrupted);
}

std::string DescribeState(const RankState& rank) {
  if (!rank.unreadable.empty()) return rank.unreadable;
  if (rank.ending) {
    const Ending& end = *rank.ending;
    if (end.cause == Ending::Cause::kExit) return "exited with " + end.message;
    return (end.cause == Ending::Cause::kInterrupt ? "interrupted by " : "ended by an uncaught ") +
           DescribeException(end);
  }
  if (rank.state == RunState::kFinished) {
    return !rank.write_error.empty() ? "finished, but its last steps could not be written"
           : rank.interrupted        ? "ended by an error in the last step"
                                     : "finished";
  }
  const int64_t idle = rank.idle_seconds.value_or(0);
  return fmt::format(
      "{}{}{}", rank.state == RunState::kUnknown ? "running or dead (this file system has no locks)" : Name(rank.state),
      rank.threads.empty() ? "" : " " + DescribePosition(rank.threads.front()),
      idle >= kIdleSecondsOfAHang ? fmt::format(", and has not moved for {} s", idle) : "");
}

std::vector<std::string> JobVerdicts(const JobState& job) {
  constexpr size_t kMostStandoffs = 3;
  std::vector<std::string> verdicts;
  for (const Standoff& standoff : std::span(job.standoffs).first(std::min(kMostStandoffs, job.standoffs.size())))
    verdicts.push_back("The ranks disagree at " + standoff.Describe() + ".");
  if (!job.dead.empty()) verdicts.push_back(Sentence(job.dead.Describe() + " died"));
  if (!job.lagging.empty()) {
    verdicts.push_back(Sentence(fmt::format("{} {} behind: others have reached step {}", job.lagging.Describe(),
                                            job.lagging.size() == 1 ? "is" : "are", job.step)));
  }
  for (const std::string& problem : job.problems) verdicts.push_back(Sentence(problem));
  return verdicts;
}

}  // namespace steptape
