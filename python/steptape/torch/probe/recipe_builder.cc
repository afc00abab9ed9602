#include "recipe_builder.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <bit>
#include <cstring>

// From ATen/autocast_mode.h, which includes every op and would treble the time to compile.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);  // NOLINT(readability-identifier-naming)
}

namespace steptape::probe {
namespace {

using Fate = PendingCall::Fate;
using recipe::Action;
using recipe::Tag;

// An op that picks from more than this outside the step is taken to read a data set.
constexpr int64_t kLargestGatheredLoad = 4 << 20;
constexpr int64_t kLargestLoadBetweenSteps = 4 << 10;
// Enough for clipping or averaging every weight. A loop that samples or searches after the update is not followed.
constexpr int64_t kMostCallsBetweenSteps = 256;
constexpr int64_t kMostCallsBetweenStepsPerMember = 4;
constexpr int64_t kSmallBuffer = 64 << 10;
constexpr int64_t kOff = -1;

bool IsMemory(const c10::TensorImpl& tensor) { return !IsNoTensor(tensor) && WhyUnreadable(tensor) == nullptr; }
int64_t BytesIn(const c10::TensorImpl& tensor) { return tensor.numel() * static_cast<int64_t>(tensor.itemsize()); }
bool Reads(OpTraits::Use use) { return use != OpTraits::Use::kNone && use != OpTraits::Use::kOverwritten; }
c10::TensorImpl& TensorOf(const Member& member) { return *static_cast<c10::TensorImpl*>(member.tensor); }

// Visits the tensors that have memory, with their use.
template <typename Visit>
void ForEachArgument(const OpTraits& traits, Values arguments, const Visit& visit) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      if (IsMemory(*tensor.unsafeGetTensorImpl())) visit(*tensor.unsafeGetTensorImpl(), traits.arguments[i]);
    });
  }
}

// Null if a recipe can hold it.
const char* WhyUnfit(const c10::IValue& value, bool in_list = false) {
  if (value.isTensor()) {
    const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
    if (tensor.is_wrapped_number()) return WhyUnfit(Unwrapped(tensor));
    return IsNoTensor(tensor) || IsMemory(tensor) ? nullptr
                                                  : "it reads a sparse, nested, quantised or subclassed tensor";
  }
  if (value.isList() && !in_list) {
    for (const c10::IValue& item : value.toListRef()) {
      if (const char* why = WhyUnfit(item, /*in_list=*/true)) return why;
    }
    return nullptr;
  }
  const bool plain = value.isNone() || value.isInt() || value.isBool() || value.isDouble() || value.isComplexDouble() ||
                     value.isString() || value.isDevice() || value.isGenerator();
  return plain ? nullptr : "one of its arguments is an object";
}

// "cuda" means the thread's current GPU, which a rerun cannot know.
c10::Device WithIndex(c10::Device device) {
  const bool is_open = !device.has_index() && (device.is_cuda() || device.is_xpu());
  return is_open ? c10::impl::VirtualGuardImpl(device.type()).getDevice() : device;
}

int64_t AutocastOn(c10::DispatchKey key, c10::DeviceType device) {
  if (c10::impl::tls_is_dispatch_key_excluded(key)) return kOff;
  return static_cast<int64_t>(at::autocast::get_autocast_dtype(device));
}

}  // namespace

uint32_t RecipeBuilder::Text(std::string_view text) {
  texts_.append(text.substr(0, text.find('\0'))).push_back('\0');
  return text_count_++;
}

uint32_t RecipeBuilder::SharedText(std::string_view text) {
  const auto known = shared_texts_.find(text);
  return (known != shared_texts_.end() ? known : shared_texts_.emplace(text, Text(text)).first)->second;
}

uint32_t RecipeBuilder::ViewNumber(const c10::TensorImpl& tensor) {
  auto known = std::ranges::find(devices_, tensor.device(), &std::pair<c10::Device, uint32_t>::first);
  if (known == devices_.end()) known = devices_.insert(known, {tensor.device(), SharedText(tensor.device().str())});
  return memory_.ViewNumber(tensor, known->second);
}

void RecipeBuilder::AddTensor(Action action, uint32_t view, const Producer& entry, uint32_t slot) {
  Begin(action, Text(entry.name->text));
  Add(Tag::kView, view);
  Add(Tag::kInteger, entry.call);
  Add(Tag::kInteger, slot);
}

void RecipeBuilder::Encode(const c10::IValue& value, bool is_dtype, std::vector<recipe::Operand>& operands) {
  if (value.isTensor()) {
    const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
    if (tensor.is_wrapped_number()) return Encode(Unwrapped(tensor), false, operands);
    operands.push_back(IsMemory(tensor) ? recipe::Operand{ViewNumber(tensor), Tag::kView}
                                        : recipe::Operand{0, Tag::kNone});
  } else if (value.isInt()) {
    operands.push_back({value.toInt(), is_dtype ? Tag::kDType : Tag::kInteger});
  } else if (value.isBool()) {
    operands.push_back({value.toBool() ? 1 : 0, Tag::kBool});
  } else if (value.isDouble()) {
    operands.push_back({std::bit_cast<int64_t>(value.toDouble()), Tag::kFloat});
  } else if (value.isList()) {
    operands.push_back({std::ssize(value.toListRef()), Tag::kList});
    for (const c10::IValue& item : value.toListRef()) Encode(item, false, operands);
  } else if (value.isComplexDouble()) {
    operands.push_back({0, Tag::kComplex});
    Encode(value.toComplexDouble().real(), false, operands);
    Encode(value.toComplexDouble().imag(), false, operands);
  } else if (value.isString()) {
    operands.push_back({SharedText(value.toStringView()), Tag::kText});
  } else if (value.isDevice()) {
    operands.push_back({SharedText(WithIndex(value.toDevice()).str()), Tag::kDevice});
  } else {
    operands.push_back({0, Tag::kNone});  // For a generator too: a rerun gives its state to the default one.
  }
}

void RecipeBuilder::RecordAsItBegan(const Member& member, int32_t kind, bool keep) {
  Output output[] = {OutputOf(member)};
  entries_.Record({.name = &names_.Get(std::string(member.name) + ".before", member.scope), .kind = kind, .keep = keep},
                  output);
}

void RecipeBuilder::BeginWith(std::span<const Member> members, const StateRequest& request) {
  if (instructions_.empty()) calls_left_between_ = kMostCallsBetweenSteps;  // Otherwise these join a step under way.
  calls_left_between_ += kMostCallsBetweenStepsPerMember * std::ssize(members);
  for (const Member& member : members) {
    const c10::TensorImpl& tensor = TensorOf(member);
    if (!IsMemory(tensor) || tensor.numel() == 0) continue;
    std::optional<uint64_t>& last = names_.Get(member.name, member.scope).held_fingerprint;
    const KnownMemory::Seal seal = request.just_recorded && last.value_or(0) != 0 && memory_.IsOnHost(tensor)
                                       ? last
                                       : memory_.FingerprintOf(tensor);
    const bool changed = std::exchange(last, seal.value_or(0)) != seal.value_or(0);
    const bool trained = member.phase == STEPTAPE_OPTIMIZER;
    const Keep keep = trained ? request.trained : request.buffers;
    if (keep == Keep::kAll && request.trained == Keep::kAll) {
      RecordAsItBegan(member, STEPTAPE_BEFORE);
    } else if (keep == Keep::kAll || (keep != Keep::kNone && changed) ||
               (keep == Keep::kSmall && BytesIn(tensor) <= kSmallBuffer)) {
      RecordAsItBegan(member, STEPTAPE_RERUN);
    } else if (!seal && !request.just_recorded) {
      // Its device fingerprints it, so that a rerun can tell if it is no longer what the last step left.
      RecordAsItBegan(member, STEPTAPE_RERUN, /*keep=*/false);
    }
    const uint32_t view = ViewNumber(tensor);
    Begin(Action::kState, Text(member.name));
    Add(Tag::kView, view);
    Add(seal ? Tag::kInteger : Tag::kNone, static_cast<int64_t>(seal.value_or(0)));
    memory_.Note(tensor, view, seal, /*trusted=*/trained && member.kind == STEPTAPE_STATE);
  }
}

void RecipeBuilder::KeepUntouched(std::span<const Member> members) {
  for (const Member& member : members) {
    if (IsMemory(TensorOf(member)) && memory_.IsUntouched(TensorOf(member))) RecordAsItBegan(member, STEPTAPE_BEFORE);
  }
}

void RecipeBuilder::SealParameters(std::span<const Member> members) {
  for (const Member& member : members) {
    const c10::TensorImpl& tensor = TensorOf(member);
    if (member.kind == STEPTAPE_PARAMETER && IsMemory(tensor)) memory_.SealLastWrite(tensor, ViewNumber(tensor));
  }
}

Producer RecipeBuilder::KeepValues(Output& output) {
  Name& name = names_.Numbered(names_.Get("rerun", ""), "input", loads_++);
  return entries_.Record({.name = &name, .kind = STEPTAPE_RERUN, .keep = true}, {&output, 1});
}

void RecipeBuilder::Load(c10::TensorImpl& tensor) {
  Output output[] = {{&tensor}};
  const Producer kept = KeepValues(*output);
  const uint32_t view = ViewNumber(tensor);
  AddTensor(Action::kLoad, view, kept, 0);
  memory_.NoteWritten(tensor, view, output->fingerprint);
}

bool RecipeBuilder::ConcernsTheStep(const OpTraits& traits, Values arguments) {
  bool reads_known = false, writes_known = false;
  int64_t unknown_bytes = 0;
  ForEachArgument(traits, arguments, [&](const c10::TensorImpl& tensor, OpTraits::Use use) {
    const bool known = memory_.HasAnyOf(tensor);
    writes_known |= known && use > OpTraits::Use::kRead;
    reads_known |= known && Reads(use);
    if (!known && Reads(use)) unknown_bytes += BytesIn(tensor);
  });
  return writes_known || (reads_known && unknown_bytes <= kLargestLoadBetweenSteps);
}

void RecipeBuilder::Plan(const OpTraits& traits, Values arguments, Stretch stretch, PendingCall& call) {
  call.fate = Fate::kIgnored;
  memory_.DropFreed();
  memory_.SetComposite(call.composite);
  if (traits.effect != OpTraits::Effect::kComputes || (!traits.writes && traits.builtin)) return;
  if (stretch == Stretch::kBetween && !ConcernsTheStep(traits, arguments)) return;
  if (stretch == Stretch::kBetween && --calls_left_between_ < 0) {
    return ForEachArgument(traits, arguments, [&](const c10::TensorImpl& tensor, OpTraits::Use use) {
      if (use > OpTraits::Use::kRead) memory_.Forget(tensor);
    });
  }

  call.why_bridged = traits.why_not_rerun;
  for (size_t i = 0; i < arguments.size() && call.why_bridged == nullptr; ++i)
    call.why_bridged = WhyUnfit(arguments[i]);
  call.fate = call.why_bridged != nullptr ? Fate::kBridged : Fate::kExecuted;
  if (call.fate != Fate::kExecuted) return;
  bool first = true;
  ForEachArgument(traits, arguments, [&](const c10::TensorImpl& tensor, OpTraits::Use use) {
    if (Reads(use) && HasChanged(tensor, stretch != Stretch::kBackward)) {
      Begin(Action::kChanged, SharedText(traits.type));
    }
    if (std::exchange(first, false) && traits.gathers && BytesIn(tensor) > kLargestGatheredLoad &&
        !memory_.Covers(tensor)) {
      call.fate = Fate::kFromOutside;
    }
  });
}

void RecipeBuilder::Prepare(const OpTraits& traits, Values arguments, PendingCall& call) {
  if (call.fate != Fate::kExecuted) return;
  ForEachArgument(traits, arguments, [&](c10::TensorImpl& tensor, OpTraits::Use use) {
    if (Reads(use) && !memory_.Covers(tensor)) Load(tensor);
  });
  call.arguments.assign(1, {std::ssize(arguments), Tag::kList});
  call.resizable.clear();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (traits.schema[i].is_out() && arguments[i].isTensor()) {
      call.resizable.emplace_back(call.arguments.size(), arguments[i].toTensor().unsafeGetTensorImpl());
    }
    Encode(arguments[i], arguments[i].isInt() && IsDType(traits.schema[i]), call.arguments);
  }
}

void RecipeBuilder::Reconsider(std::span<const Output> outputs, PendingCall& call) {
  const auto unfit = [](const Output& output) { return !IsNoTensor(*output.tensor) && !IsMemory(*output.tensor); };
  if (call.fate != Fate::kExecuted || std::ranges::none_of(outputs, unfit)) return;
  call.fate = Fate::kBridged;
  call.why_bridged = "it gives a sparse, nested, quantised or subclassed tensor";
}

void RecipeBuilder::AddModeIfChanged() {
  const std::array<int64_t, 3> mode = {c10::GradMode::is_enabled() ? 1 : 0,
                                       AutocastOn(c10::DispatchKey::AutocastCPU, c10::kCPU),
                                       AutocastOn(c10::DispatchKey::AutocastCUDA, c10::kCUDA)};
  if (std::exchange(mode_, mode) == mode) return;
  Begin(Action::kMode, SharedText(""));
  Add(Tag::kBool, mode[0]);
  for (const int64_t dtype : std::span(mode).subspan(1)) Add(dtype == kOff ? Tag::kNone : Tag::kDType, dtype);
}

void RecipeBuilder::AddSeedIfChanged(Draw& draw) {
  const std::string device = draw.generator.device().str();
  if (std::exchange(generator_states_[device], draw.StateNow()) == draw.state) return;
  std::vector<int64_t> words((draw.state.size() + sizeof(int64_t) - 1) / sizeof(int64_t));
  std::memcpy(words.data(), draw.state.data(), draw.state.size());
  Begin(Action::kSeed, SharedText(device));
  Add(Tag::kInteger, std::ssize(draw.state));
  Add(Tag::kList, std::ssize(words));
  for (const int64_t word : words) Add(Tag::kInteger, word);
}

void RecipeBuilder::Finish(const OpTraits& traits, Values results, std::span<const Output> outputs,
                           std::span<const at::Tensor> updated, const Producer* op, Stretch stretch,
                           PendingCall& call) {
  if (call.fate == Fate::kIgnored) return;
  if (call.loads_outputs()) {
    const bool counts = call.fate == Fate::kBridged && stretch != Stretch::kBetween && traits.writes;
    if (call.fate == Fate::kBridged) memory_.Distrust();
    return Bridge(traits.type.c_str(), counts ? call.why_bridged : nullptr, outputs, op);
  }
  memory_.SetComposite(call.composite);
  AddModeIfChanged();
  if (call.draw) AddSeedIfChanged(*call.draw);
  for (const auto& [operand, tensor] : call.resizable) {
    if (IsMemory(*tensor)) call.arguments[operand].number = ViewNumber(*tensor);
  }
  const auto known = op_texts_.find(&traits);
  Begin(Action::kCall, known != op_texts_.end() ? known->second : op_texts_[&traits] = SharedText(traits.overload));
  operands_.insert(operands_.end(), call.arguments.begin(), call.arguments.end());
  Add(Tag::kList, std::ssize(results));
  size_t new_results = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    const bool is_new = traits.new_results[i] && (results[i].isTensor() || results[i].isTensorList());
    Encode(is_new ? results[i] : c10::IValue(), false, operands_);
    if (is_new) ForEachTensor(results[i], [&](const at::Tensor&) { ++new_results; });
  }

  c10::SmallVector<Output, 4> written(outputs.begin(), outputs.end());
  for (const at::Tensor& tensor : updated) written.push_back({tensor.unsafeGetTensorImpl()});
  c10::SmallVector<std::pair<uint32_t, uint32_t>, 4> checks;  // Views and slots.
  const size_t list = operands_.size();
  Add(Tag::kList, 0);
  for (uint32_t slot = 0; slot < written.size(); ++slot) {
    const auto& [tensor, skipped, fingerprint, placing, is_written, stand_in] = written[slot];
    if (!IsMemory(*tensor)) continue;
    const uint32_t view = ViewNumber(*tensor);
    if (slot >= new_results) {
      Add(Tag::kView, view);
      ++operands_[list].number;
    }
    // The optimizer's temporaries are more than the rest of a step, and no code of the user's sees them.
    const bool has_arrived = stand_in == nullptr;
    const bool sealed = has_arrived && (stretch != Stretch::kOptimizer || KnownMemory::IsShared(*tensor));
    memory_.NoteWritten(*tensor, view, fingerprint || !sealed ? fingerprint : memory_.FingerprintOf(*tensor));
    if (op != nullptr && slot < outputs.size() && skipped == nullptr) checks.emplace_back(view, slot);
  }
  memory_.SetComposite(0);
  for (const auto& [view, slot] : checks) AddTensor(Action::kCheck, view, *op, slot);
}

void RecipeBuilder::Bridge(const char* type, const char* why, std::span<const Output> outputs, const Producer* entry) {
  if (why != nullptr) {
    Begin(Action::kSkip, SharedText(type));
    Add(Tag::kText, SharedText(why));
  }
  for (uint32_t slot = 0; slot < outputs.size(); ++slot) {
    const auto& [tensor, skipped, fingerprint, placing, is_written, stand_in] = outputs[slot];
    if (!IsMemory(*tensor)) continue;
    if (entry == nullptr || skipped != nullptr) {
      memory_.Forget(*tensor);
      continue;
    }
    const uint32_t view = ViewNumber(*tensor);
    AddTensor(Action::kLoad, view, *entry, slot);
    memory_.NoteWritten(*tensor, view, fingerprint);
  }
}

void RecipeBuilder::Confirm(const Entry& entry, const Producer& recorded, std::span<const Output> outputs) {
  const bool held = entry.kind == STEPTAPE_PARAMETER || entry.kind == STEPTAPE_STATE;
  for (uint32_t slot = 0; slot < outputs.size(); ++slot) {
    const auto& [tensor, skipped, fingerprint, placing, is_written, stand_in] = outputs[slot];
    if (skipped != nullptr || !IsMemory(*tensor)) continue;
    if (held) entry.name->held_fingerprint = fingerprint.value_or(0);
    const uint32_t view = ViewNumber(*tensor);
    memory_.Inspect(*tensor, view, fingerprint);
    const bool covered = memory_.Covers(*tensor);
    if (!covered && entry.keep) {
      AddTensor(Action::kLoad, view, recorded, slot);
      memory_.NoteWritten(*tensor, view, fingerprint);
      continue;
    }
    if (!covered) {
      Begin(Action::kChanged, Text(entry.name->text));
      Load(*tensor);
    }
    AddTensor(Action::kCheck, view, recorded, slot);
  }
}

void RecipeBuilder::ConfirmLaterWrite(Name& parameter, const Producer& recorded, const Output& output) {
  c10::TensorImpl& tensor = *output.tensor;
  if (output.skipped != nullptr || !IsMemory(tensor)) return;
  const uint32_t view = ViewNumber(tensor);
  memory_.Inspect(tensor, view, output.fingerprint);
  if (!memory_.Covers(tensor)) {
    Begin(Action::kChanged, Text(parameter.text));
    return;
  }
  parameter.held_fingerprint = output.fingerprint.value_or(0);
  AddTensor(Action::kCheck, view, recorded, 0);
}

void RecipeBuilder::Raised(const OpTraits& traits, std::span<const Output> written, const PendingCall& call) {
  for (const Output& output : written) {
    if (IsMemory(*output.tensor)) memory_.Forget(*output.tensor);
  }
  if (call.fate != Fate::kExecuted) return;
  AddModeIfChanged();
  generator_states_.clear();
  Begin(Action::kRaise, SharedText(traits.overload));
  operands_.insert(operands_.end(), call.arguments.begin(), call.arguments.end());
}

void RecipeBuilder::Forget(std::span<const at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (IsMemory(*tensor.unsafeGetTensorImpl())) memory_.Forget(*tensor.unsafeGetTensorImpl());
  }
}

bool RecipeBuilder::HasChanged(const c10::TensorImpl& tensor, bool check_unread) {
  if (!IsMemory(tensor) || !memory_.Inspect(tensor, check_unread)) return false;
  writers_.Forget(tensor);
  return true;
}

void RecipeBuilder::Clear() {
  memory_.Clear();
  texts_.clear();
  shared_texts_.clear();
  op_texts_.clear();
  devices_.clear();
  instructions_.clear();
  operands_.clear();
  mode_.reset();
  generator_states_.clear();
  loads_ = graphs_ = text_count_ = 0;
}

steptape_status RecipeBuilder::Submit(const char* settings) {
  const auto reset = c10::make_scope_exit([this] { Clear(); });
  const auto items = []<typename Container>(const Container& all) {
    return recipe::Items<typename Container::value_type>{all.data(), all.size()};
  };
  const recipe::Parts parts = {items(texts_), items(instructions_), items(operands_), items(memory_.views()),
                               items(memory_.dimensions())};
  return host_.recipe(recorder_, settings, &parts);
}

}  // namespace steptape::probe
