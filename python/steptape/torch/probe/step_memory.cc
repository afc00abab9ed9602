#include "step_memory.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <algorithm>

namespace steptape::probe {

StepMemory::StepMemory(const Host& host)
    : entries(host, names, writers),
      exchanges([this](const Exchange& exchange, bool arrived) { RecordResults(exchange, arrived); }),
      host_(host) {}

void StepMemory::BeginStep(const StepSettings& settings) {
  settings_ = settings;
  names.BeginStep();
  entries.BeginStep(settings);
}

void StepMemory::BeginRecipe(std::span<const Member> members, const StateRequest& request) {
  if (recipe_ == nullptr) recipe_ = std::make_unique<RecipeBuilder>(host_, settings_, names, writers, entries);
  recipe_settings_ = request.settings;
  is_rerunnable_ = true;
  recipe_->BeginWith(members, request);
}

void StepMemory::DropRecipe() {
  if (std::exchange(is_rerunnable_, false)) recipe_->Clear();
}

void StepMemory::EndStep() {
  EndTentative(nullptr, 0);
  exchanges.CompleteAll();
  if (std::exchange(is_rerunnable_, false)) entries.Check(recipe_->Submit(recipe_settings_.c_str()));
  writers.Clear();
  outside_modules.clear();
  parameters_.clear();
  update_streams_.clear();
  forward_ops.Clear();
  compiled_ops.clear();
  lineage.Clear();
  watch.Clear();
}

bool StepMemory::BeginTentative() {
  if (entries.has_mark()) return false;
  exchanges.CompleteThoseDue();
  entries.Mark();
  outside_modules_at_mark_ = outside_modules;
  entries.Check(host_.begin_tentative(settings_.recorder));
  return true;
}

void StepMemory::EndTentative(const char* graph, uint64_t calls) {
  if (!entries.has_mark()) return;
  int dropped = 0;
  if (graph != nullptr) {
    exchanges.CompleteAll();
    entries.Check(host_.drop_tentative(settings_.recorder, graph, calls, &dropped));
  } else {
    entries.Check(host_.keep_tentative(settings_.recorder));
  }
  if (dropped != 0) {
    entries.Rewind();
    outside_modules = outside_modules_at_mark_;
    writers.ForgetGone(names);
    lineage.ForgetGone(names);
    forward_ops.ForgetGone(names);
  }
  entries.Unmark();
  Distrust();
}

bool StepMemory::IsReusable() const {
  constexpr size_t kSpareNames = 1 << 16;
  return !settings_.is_capture && names.size() <= 4 * entries.count() + kSpareNames;
}

void StepMemory::Declare(const Member& member) {
  const auto* tensor = static_cast<const c10::TensorImpl*>(member.tensor);
  Name& name = names.Get(member.name, member.scope);
  if (member.kind == STEPTAPE_PARAMETER) parameters_.emplace(tensor, &name);
  if (settings_.records_ops && WhyUnreadable(*tensor) == nullptr)
    writers.Note(*tensor,
                 {.name = &name,
                  .phase = member.meaning.role == STEPTAPE_ROLE_MASTER_WEIGHT ? STEPTAPE_OPTIMIZER : STEPTAPE_FORWARD});
}

Name* StepMemory::GradientOf(const c10::TensorImpl* parameter) {
  const auto found = parameters_.find(parameter);
  return found == parameters_.end() ? nullptr : &names.GradientOf(*found->second);
}

void StepMemory::Distrust() {
  entries.Distrust();
  if (recipe() != nullptr) recipe()->Distrust();
}

Producer StepMemory::Show(const Entry& entry, std::span<Output> outputs) {
  const Producer recorded = entries.Record(entry, outputs);
  if (recipe() != nullptr) recipe()->Confirm(entry, recorded, outputs);
  return recorded;
}

void StepMemory::NoteUpdateStreams() {
  update_streams_.clear();
  for (const auto& [parameter, name] : parameters_) {
    if (SummarizerOf(*parameter, settings_.summarizers) <= 0) continue;
    if (std::ranges::count(update_streams_, parameter->device(), &c10::Stream::device) == 0)
      update_streams_.push_back(CurrentStream(parameter->device()));
  }
}

std::optional<c10::Stream> StepMemory::UpdateStreamOf(c10::Device device) const {
  const auto stream = std::ranges::find(update_streams_, device, &c10::Stream::device);
  return stream != update_streams_.end() ? std::optional(*stream) : std::nullopt;
}

void StepMemory::LinkToParameter(Name& parameter, Entry& gradient) {
  gradient.graph = gradient.source = "";
  gradient.inputs.assign(1, {.name = &parameter});
  // A module is recorded under its path, and lends its source line.
  gradient.forward = {.name = &names.Get(parameter.scope, parameter.scope)};
}

Entry StepMemory::EntryOfGradient(Name& parameter, const Output& gradient) {
  Entry entry = {.name = &names.GradientOf(parameter), .kind = STEPTAPE_GRADIENT, .phase = STEPTAPE_BACKWARD};
  exchanges.CompleteFor(*gradient.tensor);
  if (!settings_.records_ops) {
    LinkToParameter(parameter, entry);
  } else if (WhyUnreadable(*gradient.tensor) == nullptr) {
    writers.Find(*gradient.tensor, entry.inputs);
    if (!entry.inputs.empty()) entry.source = entry.inputs.front().source;
  }
  entry.name->shown_as = StateOf(*gradient.tensor);
  return entry;
}

void StepMemory::ShowGradient(const c10::TensorImpl& parameter, bool unchanged) {
  const auto named = parameters_.find(&parameter);
  if (named == parameters_.end() || !parameter.grad().defined()) return;
  Output gradient[] = {{parameter.grad().unsafeGetTensorImpl()}};
  Entry entry = EntryOfGradient(*named->second, *gradient);
  entry.unchanged = unchanged;
  NoteWrites(Show(entry, gradient), gradient);
}

void StepMemory::ShowCarriedGradient(const c10::TensorImpl& parameter) {
  const auto named = parameters_.find(&parameter);
  if (named == parameters_.end()) return;
  Name &owner = *named->second, &name = names.GradientOf(owner);
  const bool follows_update = std::exchange(name.added_to_after, updates_) != updates_;
  c10::TensorImpl* gradient = parameter.grad().defined() ? parameter.grad().unsafeGetTensorImpl() : nullptr;
  name.is_carried = (follows_update || name.is_carried) && gradient != nullptr && name.shown_as == StateOf(*gradient);
  if (name.is_carried) RecordCarried(owner, {gradient});
}

void StepMemory::RecordCarried(Name& owner, Output gradient) {
  entries.Record({.name = &names.Get(owner.text + ".grad.carried", owner.scope),
                  .phase = STEPTAPE_BACKWARD,
                  .meaning = {0, STEPTAPE_ROLE_CARRIED_GRADIENT, 0, 0, 0, 0, owner.text.c_str(), nullptr}},
                 {&gradient, 1});
}

// A write through `.data` leaves the version as it is. At level "ops" its op is known.
bool StepMemory::HasChanged(Name& name, const c10::TensorImpl& gradient) {
  exchanges.CompleteFor(gradient);
  if ((name.shown_as.first != nullptr && name.shown_as != StateOf(gradient)) ||
      (recipe() != nullptr && recipe()->HasChanged(gradient)))
    return true;
  Producers last;
  if (settings_.records_ops && WhyUnreadable(gradient) == nullptr) writers.Find(gradient, last);
  return !last.empty() && last.front().name != &name;
}

void StepMemory::ShowGradientsFor(int32_t optimizer, std::span<const Member> members) {
  ++updates_;
  std::vector<Entry> shown;
  std::vector<Output> outputs;
  for (const Member& member : members) {
    Output gradient = OutputOf(member);
    if (member.kind != STEPTAPE_GRADIENT) {
      const bool is_its_own = optimizer < 0 || member.meaning.optimizer == optimizer + 1;
      if (member.kind != STEPTAPE_PARAMETER || !is_its_own || !gradient.tensor->grad().defined()) continue;
      gradient = {gradient.tensor->grad().unsafeGetTensorImpl()};
    }
    Name &parameter = names.Get(member.name, member.scope), &name = names.GradientOf(parameter);
    steptape_meaning meaning = member.kind == STEPTAPE_GRADIENT ? member.meaning : steptape_meaning();
    if (meaning.role == 0 && names.CallsOf(name) > 0) {
      if (!HasChanged(name, *gradient.tensor)) continue;
      meaning.role = STEPTAPE_ROLE_APPLIED_GRADIENT;
      meaning.effects = name.shown_as.first == nullptr || name.shown_as.first == StateOf(*gradient.tensor).first
                            ? STEPTAPE_EFFECT_IN_PLACE
                            : 0;
    }
    Entry& entry = shown.emplace_back(EntryOfGradient(parameter, gradient));
    entry.meaning = meaning;
    if (meaning.role != 0) entry.phase = STEPTAPE_OPTIMIZER;
    outputs.push_back(gradient);
  }
  if (shown.empty()) return;
  const std::vector<Producer> recorded = entries.RecordTogether(shown, outputs);
  for (size_t i = 0; i < recorded.size(); ++i) {
    if (recipe() != nullptr) recipe()->Confirm(shown[i], recorded[i], {&outputs[i], 1});
    NoteWrites(recorded[i], {&outputs[i], 1});
  }
}

void StepMemory::NoteWrites(Producer producer, std::span<const Output> outputs) {
  for (const Output& output : outputs) {
    const bool written = output.skipped == nullptr || output.is_written;
    if (WhyUnreadable(*output.tensor) == nullptr) writers.Note(*output.tensor, written ? producer : Producer());
    ++producer.slot;
    if (producer.row >= 0) ++producer.row;
  }
}

void StepMemory::RecordResults(const Exchange& exchange, bool arrived) {
  const Producer& start = exchange.start;
  const steptape_collective fields = exchange.Fields(/*completed=*/true);
  Entry entry = {.name = &names.Get(start.name->text + ".done", start.name->scope),
                 .type = exchange.type().c_str(),
                 .source = start.source,
                 .graph = exchange.graph,
                 .phase = start.phase,
                 .keep = recipe() != nullptr,
                 .collective = &fields,
                 .stream = exchange.stream()};
  for (uint32_t slot = 0; slot < std::max<size_t>(exchange.sent_count, 1); ++slot)
    entry.inputs.emplace_back(start).slot = slot;
  Outputs outputs;
  for (const at::Tensor& tensor : exchange.received()) {
    outputs.push_back({.tensor = tensor.unsafeGetTensorImpl(),
                       .skipped = arrived ? nullptr : "its collective was not known to have completed",
                       .placing = {exchange.placement(), nullptr}});
  }
  const Producer done = entries.Record(entry, outputs);
  // Once Steptape lets go of a result, the stream that allocated it could use its memory ahead of the summary.
  for (const at::Tensor& result : exchange.received()) {
    if (arrived && !entry.stream && !settings_.is_capture && result.is_cuda() && result.has_storage()) {
      c10::impl::VirtualGuardImpl(c10::kCUDA)
          .recordDataPtrOnStream(result.storage().data_ptr(), CurrentStream(result.device()));
    }
  }
  if (recipe() != nullptr) recipe()->Bridge(entry.type, nullptr, outputs, &done);
  if (arrived) NoteWrites(done, outputs);
}

}  // namespace steptape::probe
