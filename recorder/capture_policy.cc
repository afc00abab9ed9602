#include "recorder/capture_policy.h"

#include <algorithm>

#include "core/errors.h"
#include "core/text.h"
#include "recorder/jobs.h"
#include "schema/limits.h"

namespace steptape {
namespace {

Result<std::vector<Selector>> ParsePatterns(std::string_view option, const std::vector<std::string>& patterns) {
  std::vector<Selector> selectors;
  for (const std::string& pattern : patterns) {
    Result<Selector> selector = Selector::Parse(pattern);
    if (!selector.ok()) return Within(option, selector.error());
    selectors.push_back(*std::move(selector));
  }
  return selectors;
}

bool AnyMatches(const std::vector<Selector>& selectors, const std::string& name, uint32_t slot, Kind kind) {
  return std::ranges::any_of(selectors, [&](const Selector& selector) { return selector.Matches(name, slot, kind); });
}

}  // namespace

Result<CapturePolicy> CapturePolicy::Make(const RecorderOptions& options) {
  if (options.every < 1) return Invalid("every is {}, and must be at least 1", options.every);
  if (options.start_step < 0 || options.start_step > kMaxStep) {
    return Invalid("start_step is {}, and must be from 0 to 2^62", options.start_step);
  }
  if (options.queue_bytes < kValueBlockBytes) {
    return Invalid("the queue is {}, and must be at least {}", FormatByteSize(options.queue_bytes),
                   FormatByteSize(kValueBlockBytes));
  }
  if (options.segment_bytes == 0) return Invalid("the segment size is 0");
  if (options.max_stall.count() < 0 || options.max_stall > std::chrono::hours(24)) {
    return Invalid("max_stall must be from 0 to a day");
  }

  CapturePolicy policy;
  policy.every_ = options.every;
  policy.start_step_ = options.start_step;
  STEPTAPE_ASSIGN(policy.keep_, ParsePatterns("keep", options.keep));
  STEPTAPE_ASSIGN(policy.include_, ParsePatterns("include", options.include));
  STEPTAPE_ASSIGN(policy.exclude_, ParsePatterns("exclude", options.exclude));
  Result<StepSet> steps = StepSet::Parse(options.keep_steps);
  if (!steps.ok()) return Within("keep_steps", steps.error());
  policy.keep_steps_ = *std::move(steps);
  return policy;
}

bool CapturePolicy::KeepsValuesIn(int64_t step) const {
  return keep_steps_.Contains(step) || (step == kInitialStep && keep_steps_.Contains(start_step_));
}

bool CapturePolicy::Keeps(const std::string& name, uint32_t slot, Kind kind) const {
  return AnyMatches(keep_, name, slot, kind);
}

bool CapturePolicy::Reads(const std::string& name, uint32_t slot, Kind kind) const {
  return kind == Kind::kLogged ||
         ((include_.empty() || AnyMatches(include_, name, slot, kind)) && !AnyMatches(exclude_, name, slot, kind));
}

std::vector<std::string> CapturePolicy::WarnOfIdlePatterns(const CapturedStep& step) const {
  std::vector<std::string> warnings;
  const auto check = [&](std::string_view option, const Selector& selector) {
    const auto matches = [&](const CapturedNode& captured) {
      const Node& node = captured.known->node;
      return selector.MatchesAnySlot(node.name, node.outputs, node.kind);
    };
    if (step.nodes.empty() || std::ranges::any_of(step.nodes, matches)) return;
    std::vector<std::string> names;
    names.reserve(step.nodes.size());
    for (const CapturedNode& captured : step.nodes) names.push_back(captured.known->node.name);
    warnings.push_back(fmt::format("{} pattern '{}' matches nothing in step {}.{}", option, selector.text(),
                                   step.number, SuggestPattern(selector.text(), names)));
  };
  for (const Selector& selector : keep_) check("keep", selector);
  for (const Selector& selector : include_) check("include", selector);
  for (const Selector& selector : exclude_) check("exclude", selector);
  return warnings;
}

}  // namespace steptape
