#include "replayer/debugger/faults.h"

#include <algorithm>
#include <limits>

#include "core/errors.h"
#include "core/hash.h"

namespace steptape {
namespace {

enum Form : size_t { kSlow, kPace, kDisconnect, kEnd, kLostHeartbeats, kVersionMismatch, kMissing, kOversized };

constexpr double kNever = std::numeric_limits<double>::infinity();

// Where a form has a chance, that is its last setting.
std::span<const ClauseForm> Forms() {
  constexpr ClauseForm::Setting kChance = {"chance", 1, 0, 1};
  static const std::vector<ClauseForm> forms = {
      {"slow", {{"seconds", 1, 0, 86'400}, {"jitter", 0, 0, 86'400}, kChance}, /*takes_pattern=*/false},
      {"pace", {{"speed", 1, 1e-6, 1e9}}, /*takes_pattern=*/false},
      {"disconnect", {{"seconds", kNever, 0, kNever}, kChance}},
      {"end", {kChance}},
      {"lost_heartbeats", {}, /*takes_pattern=*/false},
      {"version_mismatch", {}, /*takes_pattern=*/false, /*takes_steps=*/false},
      {"missing_tensor", {kChance}},
      {"oversized_tensor", {{"gib", 2, 1e-3, 1e6}, kChance}},
  };
  return forms;
}

bool IsBreakdown(const Clause& fault) { return fault.form == kDisconnect || fault.form == kEnd; }
bool Covers(const Clause& fault, int64_t step) { return !fault.steps || fault.steps->Contains(step); }

Status CheckPossible(const Clause& fault, Trace& trace) {
  const bool needs_a_step_to_run = fault.form < kLostHeartbeats;
  if (std::ranges::none_of(trace.steps(), [&](int64_t step) { return Covers(fault, step); }) &&
      (needs_a_step_to_run || !Covers(fault, kInitialStep)))
    return MakeError(ErrorCode::kNotRecorded, "it names none of the trace's steps, which are {}",
                     FormatSteps(trace.steps()));
  if (!fault.pattern) return {};
  if (!trace.Has(*fault.pattern)) return trace.UnknownName(fault.pattern->text());
  const auto has_op = [&](const Step& step) {
    return std::ranges::any_of(step.layout->ops(), [&](const Entry& op) {
      return fault.pattern->MatchesAnySlot(op.node->name, op.node->outputs, op.node->kind);
    });
  };
  if (IsBreakdown(fault) && !trace.FindStep(has_op)) return Invalid("'{}' is no op", fault.pattern->text());
  return {};
}

// From the end of the step before, if that is of the same attempt.
Seconds RecordedDuration(Trace& trace, int64_t number) {
  const Result<std::shared_ptr<const Step>> step = trace.Load(number);
  if (!step.ok()) return {};
  const std::shared_ptr<const Step> before = trace.LoadPrevious(**step);
  const bool follows = before != nullptr && before->number != kInitialStep && !trace.BeginsAttempt(number);
  const auto begin = static_cast<double>(follows ? before->facts.end_ns : (*step)->facts.begin_ns);
  return Seconds(std::max(static_cast<double>((*step)->facts.end_ns) - begin, 0.0) * 1e-9);
}

}  // namespace

std::string DescribeFaults() { return DescribeForms(Forms()); }

std::vector<std::string_view> FaultNames() {
  std::vector<std::string_view> names;
  for (const ClauseForm& form : Forms()) names.push_back(form.word);
  return names;
}

Result<Faults> Faults::Parse(std::span<const std::string> texts, uint64_t seed, Trace& trace) {
  Faults faults;
  faults.random_ = Random(seed);
  for (const std::string& text : texts) {
    Result<Clause> fault = ParseClause(text, Forms(), "fault");
    const Status status = fault.ok() ? CheckPossible(*fault, trace) : fault.error();
    if (!status.ok()) return Within(fmt::format("fault '{}'", text), status.error());
    faults.faults_.push_back(*std::move(fault));
  }
  return faults;
}

bool Faults::mismatches_version() const { return std::ranges::count(faults_, kVersionMismatch, &Clause::form) > 0; }

bool Faults::concerns_heartbeats() const { return std::ranges::count(faults_, kLostHeartbeats, &Clause::form) > 0; }

bool Faults::strikes_at_ops() const {
  return std::ranges::any_of(faults_, [](const Clause& fault) { return IsBreakdown(fault) && fault.pattern; });
}

bool Faults::LosesHeartbeatsIn(int64_t step) const {
  return std::ranges::any_of(
      faults_, [step](const Clause& fault) { return fault.form == kLostHeartbeats && Covers(fault, step); });
}

bool Faults::Strikes(size_t fault, int64_t step, std::string_view name) const {
  return Covers(faults_[fault], step) &&
         random_.For(fault).For(step).For(Checksum(BytesOfText(name))).Fraction() < faults_[fault].settings.back();
}

Seconds Faults::DurationOf(Trace& trace, int64_t step) const {
  Seconds duration{};
  for (size_t i = 0; i < faults_.size(); ++i) {
    const Clause& fault = faults_[i];
    if (fault.form == kSlow && Strikes(i, step, ""))
      duration += Seconds(fault.settings[0] + fault.settings[1] * random_.For(i).For(step).Fraction());
    if (fault.form == kPace && Covers(fault, step)) duration += RecordedDuration(trace, step) / fault.settings[0];
  }
  return duration;
}

std::optional<Faults::Breakdown> Faults::BreakdownAt(int64_t step, const Entry* op) {
  for (size_t i = 0; i < faults_.size(); ++i) {
    const Clause& fault = faults_[i];
    if (!IsBreakdown(fault) || fault.pattern.has_value() != (op != nullptr) || !Covers(fault, step)) continue;
    if (op != nullptr && !fault.pattern->MatchesAnySlot(op->node->name, op->node->outputs, op->node->kind)) continue;
    if (!Strikes(i, step, op != nullptr ? op->node->name : "") || !struck_.emplace(i, step).second) continue;
    if (fault.form == kEnd) return Breakdown{Breakdown::Kind::kEnd};
    return Breakdown{Breakdown::Kind::kDisconnect, Seconds(fault.settings[0])};
  }
  return std::nullopt;
}

const Clause* Faults::OnTensor(size_t form, int64_t step, const Tensor& tensor) const {
  for (size_t i = 0; i < faults_.size(); ++i) {
    const Clause& fault = faults_[i];
    if (fault.form == form && Strikes(i, step, tensor.name()) &&
        (!fault.pattern || fault.pattern->Matches(tensor.node().name, tensor.slot(), tensor.node().kind)))
      return &fault;
  }
  return nullptr;
}

bool Faults::Hides(int64_t step, const Tensor& tensor) const { return OnTensor(kMissing, step, tensor) != nullptr; }

std::optional<uint64_t> Faults::FalseSizeOf(int64_t step, const Tensor& tensor) const {
  const Clause* fault = OnTensor(kOversized, step, tensor);
  return fault != nullptr ? std::optional(static_cast<uint64_t>(fault->settings[0] * 0x1p30)) : std::nullopt;
}

}  // namespace steptape
