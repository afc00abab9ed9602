#include "op_traits.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string_view>
#include "recorder_c.h"

namespace steptape::probe {
namespace {

bool IsOneOf(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool Allocates(std::string_view label) {
  return label.starts_with("empty") || label.starts_with("_empty") || label.starts_with("new_empty");
}

bool OnlyBorrowsShape(std::string_view label) { return label.ends_with("_like") || label.starts_with("new_"); }

bool IgnoresWhatItOverwrites(std::string_view label) {
  return IsOneOf(label, {"copy_", "fill_", "zero_", "bernoulli_", "cauchy_", "exponential_", "geometric_",
                         "log_normal_", "normal_", "random_", "uniform_", "_foreach_copy_", "_foreach_zero_"});
}

bool UpdatesUnsaid(std::string_view label, std::string_view argument) {
  return label.find("batch_norm") != std::string_view::npos && label.find("backward") == std::string_view::npos &&
         argument.starts_with("running_");
}

bool HoldsTensors(const c10::Argument& result) {
  const auto is_tensor = [](const c10::TypePtr& type) { return type->kind() == c10::TypeKind::TensorType; };
  return is_tensor(result.type()) || std::ranges::any_of(result.type()->containedTypes(), is_tensor);
}

int PlaceOf(const std::vector<c10::Argument>& arguments, std::string_view name) {
  const auto found = std::ranges::find(arguments, name, &c10::Argument::name);
  return found == arguments.end() ? -1 : static_cast<int>(found - arguments.begin());
}

void FindUnwrittenResults(const c10::FunctionSchema& schema, std::string_view label, OpTraits& traits) {
  if (IsOneOf(label, {"_ctc_loss", "_scaled_dot_product_efficient_attention", "_efficient_attention_forward"}))
    traits.workspaces = 1U << 1;
  if (IsOneOf(label, {"mkldnn_rnn_layer", "_cudnn_rnn", "cudnn_batch_norm"})) traits.workspaces = 1U << 3;
  if (label.find("attention") == std::string_view::npos) return;
  // CUDA's attention kernels return empty tensors for the state of a generator that they have not used.
  const auto bit_of = [&](std::string_view name) {
    const int place = PlaceOf(schema.returns(), name);
    return place < 0 ? 0 : 1U << place;
  };
  traits.workspaces |= bit_of("unused");
  traits.dropout_seeds = bit_of("philox_seed") | bit_of("philox_offset") | bit_of("rng_state");
  traits.dropout_argument = PlaceOf(schema.arguments(), "dropout_p");
}

bool IsView(const c10::OperatorHandle& op, std::string_view label) {
  const auto aliases = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  const std::vector<c10::Argument>& results = op.schema().returns();
  return (!results.empty() && std::ranges::all_of(results, aliases)) || op.hasTag(at::Tag::inplace_view) ||
         IsOneOf(label, {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream", "set_data"});
}

// Composite ops are looked through. At the level below them, each backward node has exactly one forward op.
bool IsComposite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

OpTraits::Effect EffectOf(const c10::OperatorHandle& op, std::string_view type, std::string_view label) {
  using enum OpTraits::Effect;
  // The last three only call c10d's ops and torch's own.
  for (const std::string_view family : {"profiler::", "_c10d_functional", "_dtensor::", "fsdp::"}) {
    if (type.starts_with(family)) return kHidden;
  }
  if (type.starts_with("c10d::")) return kSends;
  if (IsComposite(op)) return kHidden;
  if (Allocates(label)) return kAllocates;
  return IsView(op, label) ? kViews : kComputes;
}

OpTraits Describe(const c10::OperatorHandle& op) {
  using enum OpTraits::Use;
  OpTraits traits;
  traits.type = op.schema().name();
  traits.label = traits.type.substr(traits.type.rfind(':') + 1);
  const std::string_view builtin = traits.type.starts_with("aten::") ? std::string_view(traits.label) : "";
  traits.effect = EffectOf(op, traits.type, builtin);
  traits.overload = traits.type + '.' + (op.schema().overload_name().empty() ? "default" : op.schema().overload_name());
  traits.schema = op.schema().arguments();
  traits.builtin = !builtin.empty();
  if (!traits.builtin) traits.why_not_rerun = "it is a custom op";
  if (IsOneOf(builtin, {"from_file", "_pin_memory"})) traits.why_not_rerun = "it is not a pure tensor op";
  traits.writes = op.schema().is_mutable() || std::ranges::any_of(op.schema().returns(), HoldsTensors);
  traits.mutates = op.schema().is_mutable() && traits.effect == OpTraits::Effect::kComputes;
  traits.precedes_assignment = builtin == "_has_compatible_shallow_copy_type";
  traits.stated_effects = (traits.builtin ? STEPTAPE_EFFECT_PRIMITIVE : 0) |
                          (traits.mutates ? STEPTAPE_EFFECT_IN_PLACE : 0) |
                          (traits.effect == OpTraits::Effect::kViews ? STEPTAPE_EFFECT_VIEW : 0);
  traits.gathers = IsOneOf(builtin, {"index", "index_select", "gather", "take", "embedding"});
  traits.draws = op.hasTag(at::Tag::nondeterministic_seeded) && builtin.find("backward") == std::string_view::npos;
  FindUnwrittenResults(op.schema(), builtin, traits);
  if (IsOneOf(builtin, {"_to_copy", "copy_", "_foreach_copy_"})) {
    traits.non_blocking_argument = PlaceOf(traits.schema, "non_blocking");
    traits.source_argument = builtin == "_to_copy" ? 0 : 1;
  }
  traits.has_cpu_autocast = op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU);
  traits.has_cuda_autocast = op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA);
  for (const c10::Argument& argument : op.schema().arguments()) {
    const bool first = traits.arguments.empty();
    if (traits.effect == OpTraits::Effect::kViews) {
      traits.arguments.push_back(kRead);
    } else if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
      traits.arguments.push_back(argument.is_out() || IgnoresWhatItOverwrites(builtin) ? kOverwritten : kUpdated);
    } else if (UpdatesUnsaid(builtin, argument.name())) {
      traits.arguments.push_back(kReadAndUpdated);
    } else {
      traits.arguments.push_back(first && OnlyBorrowsShape(builtin) ? kNone : kRead);
    }
  }
  for (const c10::Argument& result : op.schema().returns()) traits.new_results.push_back(!result.alias_info());
  return traits;
}

}  // namespace

uint32_t OpTraits::UnwrittenResults(std::span<const c10::IValue> given) const {
  const bool has_dropout = dropout_argument >= 0 && given[dropout_argument] != c10::IValue(0.0);
  return workspaces | (has_dropout ? 0 : dropout_seeds);
}

const c10::IValue* OpTraits::SourceOfCopyThatDoesNotBlock(std::span<const c10::IValue> given) const {
  return non_blocking_argument >= 0 && given[non_blocking_argument] == c10::IValue(true) ? &given[source_argument]
                                                                                         : nullptr;
}

const OpTraits* TraitsCache::Of(const at::RecordFunction& call) {
  const char* name = call.name();
  const auto found = known_.find(name);
  // A library that is unloaded frees its schemas, so the address may have been used again.
  if (found != known_.end() && found->second->type == name) return found->second.get();
  const std::optional<c10::OperatorName> full_name = call.operator_name();
  const std::optional<c10::OperatorHandle> op =
      full_name ? c10::Dispatcher::singleton().findSchema(*full_name) : std::nullopt;
  return op ? (known_[name] = std::make_unique<OpTraits>(Describe(*op))).get() : nullptr;
}

}  // namespace steptape::probe
