#include "replayer/analysis/why/why.h"

#include <algorithm>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/check/check.h"
#include "replayer/analysis/check/job_outcome.h"
#include "replayer/analysis/findings/episodes.h"
#include "replayer/analysis/why/inside_kernel.h"
#include "replayer/analysis/why/samples.h"
#include "replayer/analysis/why/spike_scene.h"
#include "replayer/analysis/why/walk.h"

namespace steptape {
namespace {

constexpr double kLeastSurge = 4;  // For a tensor that was asked about.
constexpr double kLeastSurgeOfFinding = 1.5;

// Users know the trouble by the loss, which may show it only in the step after it began.
std::optional<Explanation> FromTheLoss(Trace& trace, const Diagnosis& finding) {
  auto number = std::ranges::lower_bound(trace.steps(), finding.when);
  for (int tries = 0; tries < 2 && number != trace.steps().end(); ++tries, ++number) {
    const Result<std::shared_ptr<const Step>> step = trace.Load(*number);
    if (!step.ok()) continue;
    StepView view;
    view.Show(*step);
    const std::optional<StepView::Loss> loss = view.loss();
    if (!loss || !IsBad(view.At(*loss->entry))) continue;
    Explanation explanation = WalkNonFinite(trace, *step, view.At(*loss->entry));
    const Place* origin = explanation.chain.empty() ? nullptr : &explanation.chain.back().place;
    if (origin != nullptr && origin->step == finding.place.step && origin->tensor == finding.place.tensor)
      return explanation;
  }
  return std::nullopt;
}

// The origin is one of the ops that compute the loss, or part of the backward of one.
bool EndsAtTheLoss(const Explanation& found, const StepView& view) {
  if (found.chain.empty() || found.chain.back().kind != Kind::kOutput ||
      found.chain.back().place.step != view.step().number)
    return false;
  const Result<Tensor> origin = FindTensor(view.step(), found.chain.back().place.tensor, found.chain.back().place.call);
  return origin.ok() && !UpToLastLayer(view)[view.ForwardOf(origin->entry()).position];
}

// A leap of the loss is judged against the history of all layers. Any other tensor is first followed through its
// inputs, and that walk stands unless it ends at the loss function, which explains nothing.
Explanation WalkLeap(Trace& trace, const std::shared_ptr<const Step>& step, const Tensor& start, int64_t last,
                     double least_growth) {
  StepView view;
  view.Show(step);
  const std::optional<StepView::Loss> loss = view.loss();
  const bool is_loss = start.node().Is(TensorRole::kLoss) || (loss && loss->entry == &start.entry());
  Explanation surge = WalkSurge(trace, step, start, least_growth);
  if (!is_loss && !EndsAtTheLoss(surge, view)) return surge;
  if (surge.chain.empty() && least_growth > kLeastSurgeOfFinding) return surge;
  Explanation spike = WalkSpike(trace, step->number, last);
  return spike.chain.empty() ? surge : spike;
}

Explanation FromFinding(Trace& trace, const Diagnosis& finding) {
  Explanation explanation;
  const Place& place = finding.place;
  trace.Focus(place.attempt);
  const Result<std::shared_ptr<const Step>> began = trace.Load(finding.when);
  const std::shared_ptr<const Step> step = !began.ok()                  ? nullptr
                                           : place.step == kInitialStep ? trace.LoadInitialOf(**began)
                                                                        : *began;
  const Result<Tensor> tensor =
      step != nullptr ? FindTensor(*step, place.tensor, place.call) : Error{ErrorCode::kNotRecorded, ""};

  if (tensor.ok() && IsNonFinite(finding.symptom) && IsBad(*tensor)) {
    std::optional<Explanation> of_loss = FromTheLoss(trace, finding);
    explanation = of_loss ? *std::move(of_loss) : WalkNonFinite(trace, step, *tensor);
  } else if (tensor.ok() && ComesInEpisodes(finding.symptom)) {
    explanation = WalkLeap(trace, step, *tensor, finding.out_of_bounds_in, kLeastSurgeOfFinding);
  }
  if (explanation.chain.empty()) {
    explanation = {.chain = {{place, tensor.ok() ? tensor->node().kind : Kind::kOutput}},
                   .message = MessageWithRemedy(finding)};
    if (!began.ok() && finding.symptom != Symptom::kException) explanation.outside = Explanation::Outside::kNotRecorded;
  }
  if (explanation.symptom != "nan" && explanation.symptom != "inf") explanation.symptom = Name(finding.symptom);
  return explanation;
}

// Of two in one step, one that an op made comes before one that came as an input or from other ranks.
void KeepEarlier(Explanation other, std::optional<Explanation>& earliest) {
  const auto order = [](const Explanation& found) {
    const Place origin = found.chain.empty() ? Place() : found.chain.back().place;
    return std::tuple(found.chain.empty(), !found.incomplete, origin.step,
                      found.outside == Explanation::Outside::kInput || found.received, origin.phase);
  };
  if (!earliest || order(other) < order(*earliest)) earliest = std::move(other);
}

// Most findings need the steps around the one that was asked about.
Result<CheckReport> CheckAround(const std::string& path, CheckOptions check, int64_t step) {
  STEPTAPE_ASSIGN(check.steps, StepSet::Parse(FormatStep(step)));
  STEPTAPE_ASSIGN(CheckReport alone, Check(path, check));
  if (!alone.diagnoses.empty()) return alone;
  check.steps = StepSet::All();
  STEPTAPE_ASSIGN(CheckReport whole, Check(path, std::move(check)));
  std::ranges::copy_if(whole.diagnoses, std::back_inserter(alone.diagnoses),
                       [&](const Diagnosis& found) { return found.when <= step && step <= found.until; });
  return alone;
}

Result<Explanation> FromFirstFinding(const Trace& first, const WhyOptions& options) {
  CheckOptions check = {.trace = options.trace, .progress = options.progress};
  check.trace.value_source = nullptr;
  STEPTAPE_ASSIGN(const CheckReport report, options.step ? CheckAround(first.path(), std::move(check), *options.step)
                                                         : Check(first.path(), std::move(check)));
  std::optional<Explanation> earliest;
  for (const Diagnosis& finding : report.diagnoses) {
    if (earliest && (earliest->outside != Explanation::Outside::kInput || !IsNonFinite(finding.symptom) ||
                     finding.when != report.diagnoses.front().when)) {
      break;
    }
    STEPTAPE_ASSIGN(Trace trace, first.OpenPeer(finding.place.rank));
    KeepEarlier(FromFinding(trace, finding), earliest);
  }
  if (earliest) {
    earliest->ending = report.ending;
    return *earliest;
  }
  std::string message =
      fmt::format("There is no finding in {}{}.", Counted(report.steps_checked + report.steps_replaced, "step"),
                  report.incomplete ? ", but not everything was recorded" : "");
  if (!report.triggers.empty()) {
    const Pin& trigger = report.triggers.front().trigger;
    message += fmt::format(" Trigger '{}' fired in step {}.", trigger.reason, FormatStep(trigger.step));
  }
  return Explanation{.message = message, .incomplete = report.incomplete, .ending = report.ending};
}

// The first of its calls that is not finite.
std::optional<Tensor> BadCallOf(const Step& step, const std::string& name, std::optional<uint32_t> call) {
  const auto [calls, slot] = step.layout->CallsAndSlot(name);
  for (const Entry* entry : calls) {
    const bool wanted = call.value_or(entry->call) == entry->call && slot < entry->node->outputs;
    if (wanted && IsBad(Tensor(step, *entry, slot))) return Tensor(step, *entry, slot);
  }
  return std::nullopt;
}

Result<Explanation> FromTensorIn(Trace& trace, int64_t number, const std::string& name, std::optional<uint32_t> call) {
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
  STEPTAPE_ASSIGN(const Tensor tensor, trace.Find(*step, name, call));
  if (const std::optional<Tensor> bad = BadCallOf(*step, name, call)) return WalkNonFinite(trace, step, *bad);
  if (tensor.summary() == nullptr) return tensor.ReadValues().error();
  Explanation explanation = WalkLeap(trace, step, tensor, number, kLeastSurge);
  if (explanation.chain.empty()) {
    explanation.message =
        fmt::format("{} is finite in step {}, and is not known to have grown {} times since the step before.",
                    tensor.name(), FormatStep(number), kLeastSurge);
  }
  return explanation;
}

Result<Explanation> FromTensor(Trace& trace, const std::string& name, const WhyOptions& options) {
  if (!trace.FindStepWith(name)) return trace.UnknownName(name);
  std::optional<Explanation> harmless;
  std::optional<int64_t> first_skipped;
  bool incomplete = !trace.gaps().empty() || !trace.evicted().empty();
  const std::vector<int64_t> numbers = trace.StepsWithInitial();
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (options.progress) options.progress(i, numbers.size());
    const Result<std::shared_ptr<const Step>> step = trace.Load(numbers[i]);
    incomplete |= !step.ok() || !(*step)->incomplete.empty();
    if (!step.ok()) continue;
    const Result<Tensor> tensor = FindTensor(**step, name, options.call);
    incomplete |= tensor.ok() && tensor->summary() == nullptr;
    const std::optional<Tensor> bad = BadCallOf(**step, name, options.call);
    // A scaler overflows the gradients on purpose now and then.
    const bool routine = bad && bad->node().phase != Phase::kForward &&
                         LoggedNumber(**step, kUpdateSkipped).value_or(0) != 0 && !IsHeld(bad->node().kind);
    if (routine && !first_skipped) first_skipped = numbers[i];
    if (!bad || routine || (harmless && bad->summary()->nan == 0)) continue;
    Explanation explanation = WalkNonFinite(trace, *step, *bad);
    if (!explanation.chain.empty()) return explanation;
    harmless = std::move(explanation);
  }
  if (first_skipped) {
    STEPTAPE_ASSIGN(Explanation explanation, FromTensorIn(trace, *first_skipped, name, options.call));
    explanation.message += " A gradient scaler skipped every step in which it was not finite.";
    return explanation;
  }
  if (harmless) return *harmless;
  return Explanation{
      .message = fmt::format("{} is finite in {}{}. Name a --step to follow a leap in its size.", name,
                             Counted(trace.steps().size(), "step"), incomplete ? ", as far as it is recorded" : ""),
      .incomplete = incomplete};
}

// The first attempt of the job in which the tensor is not finite, even if a later one has replaced those steps.
Result<Explanation> FromTensorInJob(Trace& trace, const std::string& name, const WhyOptions& options) {
  const std::vector<const Attempt*> job = trace.NewestJob();
  for (const Attempt* attempt : job.size() > 1 || !job[0]->drafts.empty() ? job : std::vector<const Attempt*>()) {
    trace.Focus(attempt->number);
    if (Result<Explanation> found = FromTensor(trace, name, options); found.ok() && !found->chain.empty()) return found;
  }
  trace.Focus(std::nullopt);
  return FromTensor(trace, name, options);
}

// A rank may lack the tensor or the step, as the stages of a pipeline do.
Result<Explanation> FromTensorOnAny(const Trace& first, const std::string& name, const WhyOptions& options) {
  std::optional<Explanation> earliest;
  std::optional<Error> error;
  for (const uint32_t rank : first.roster().ranks) {
    Result<Trace> trace = rank == first.rank() ? first : first.OpenPeer(rank);
    Result<Explanation> found = !trace.ok()    ? trace.error()
                                : options.step ? FromTensorIn(*trace, *options.step, name, options.call)
                                               : FromTensorInJob(*trace, name, options);
    if (found.ok()) {
      KeepEarlier(*std::move(found), earliest);
    } else if (!error || (error->code == ErrorCode::kNotFound && found.error().code != ErrorCode::kNotFound)) {
      error = found.error();
    }
  }
  if (!earliest) return error.value_or(Error{ErrorCode::kNotFound, "there is no rank"});
  earliest->incomplete |= earliest->chain.empty() && error && error->code != ErrorCode::kNotFound;
  return *earliest;
}

void NoteUnseenCode(const Trace& trace, Explanation& found) {
  const std::optional<SegmentInfo>& info = trace.attempts().back().info;
  const KeyValues::value_type modules = {"torch.level", "modules"};
  if (found.chain.empty() || found.chain.back().kind != Kind::kOutput ||
      found.chain.back().place.phase == Phase::kOptimizer || !FollowsAValue(found) || !info ||
      std::ranges::count(info->environment, modules) == 0)
    return;
  found.message +=
      " Only modules are recorded, so it may have begun in the code before this one. Level \"ops\" shows that.";
}

}  // namespace

bool FollowsAValue(const Explanation& found) {
  return std::ranges::count(
             std::array{"nan", "inf", "overflow", "surge", "loss_spike", "exploding_gradients", "loss_scale_collapse"},
             found.symptom) > 0;
}

std::string_view Name(Explanation::Outside outside) {
  constexpr std::array<std::string_view, 4> kNames = {"", "input", "initial", "not_recorded"};
  return kNames.at(static_cast<size_t>(outside));
}

Result<Explanation> Why(const std::string& path, const WhyOptions& options) {
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(path, options.trace));
  if (options.step && trace.roster().ranks.size() == 1) STEPTAPE_TRY(trace.Load(*options.step));
  STEPTAPE_ASSIGN(Explanation found,
                  options.tensor ? FromTensorOnAny(trace, *options.tensor, options) : FromFirstFinding(trace, options));
  JobEnding ending = found.ending;
  if (options.tensor) {
    STEPTAPE_ASSIGN(ending, ReadJobEnding(path, options.trace));
  }
  if (!found.chain.empty() && (found.received || trace.rank_count() > 1)) {
    STEPTAPE_ASSIGN(const Trace receiver, trace.OpenPeer(found.chain.back().place.rank));
    if (FollowsAValue(found)) found = CrossCollectives(receiver, found);
  }
  if (!found.chain.empty() && (found.symptom == "nan" || found.symptom == "inf")) {
    STEPTAPE_ASSIGN(Trace of_origin, trace.OpenPeer(found.chain.back().place.rank));
    FindSamplesOfNonFinite(of_origin, found);
    LookInsideKernel(of_origin, found);
  }
  found.incomplete |= found.chain.empty() && !trace.roster().missing.empty();
  NoteUnseenCode(trace, found);
  found.several_ranks = trace.rank_count() > 1;
  found.several_attempts = trace.NewestJob().size() > 1;
  found.ending = std::move(ending);
  return found;
}

}  // namespace steptape
