#include "arguments.h"

#include <ATen/Context.h>

#include <array>
#include <bit>
#include <charconv>

namespace steptape::probe {
namespace {

constexpr size_t kLongestDescription = 200;

uint64_t DigestOf(std::string_view text) { return std::hash<std::string_view>()(text); }
uint64_t DigestOf(const Bytes& bytes) { return DigestOf({reinterpret_cast<const char*>(bytes.data()), bytes.size()}); }

void Mix(uint64_t word, uint64_t& digest) { digest = (std::rotl(digest, 23) ^ word) * 0x9E3779B97F4A7C15 + 1; }

void MixValue(const c10::IValue& value, uint64_t& digest) {
  if (value.isTensor()) {
    const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
    if (tensor.is_wrapped_number()) MixValue(Unwrapped(tensor), digest);
  } else if (value.isInt()) {
    Mix(value.toInt(), digest);
  } else if (value.isBool()) {
    Mix(value.toBool() ? 'T' : 'F', digest);
  } else if (value.isDouble()) {
    Mix(std::bit_cast<uint64_t>(value.toDouble()) ^ 'D', digest);
  } else if (value.isComplexDouble()) {
    MixValue(value.toComplexDouble().real(), digest);
    MixValue(value.toComplexDouble().imag(), digest);
  } else if (value.isString()) {
    Mix(DigestOf(value.toStringView()), digest);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) MixValue(item, digest);
    Mix(']', digest);
  } else {
    Mix('N', digest);
  }
}

template <typename Number, typename... Format>
std::string Digits(Number number, Format... format) {
  std::array<char, 32> text = {};
  return {text.data(), std::to_chars(text.begin(), text.end(), number, format...).ptr};
}

// Empty for what is a tensor, or says nothing about the result.
std::string Format(const c10::IValue& value, bool is_dtype) {
  if (value.isTensor()) {
    const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
    return tensor.is_wrapped_number() ? Format(Unwrapped(tensor), false) : "";
  }
  if (value.isInt()) return is_dtype ? c10::toString(value.toScalarType()) : Digits(value.toInt());
  if (value.isBool()) return value.toBool() ? "True" : "False";
  if (value.isDouble()) return Digits(value.toDouble());
  if (value.isComplexDouble()) {
    return "complex(" + Digits(value.toComplexDouble().real()) + ", " + Digits(value.toComplexDouble().imag()) + ")";
  }
  if (value.isString()) return "'" + value.toStringRef() + "'";
  std::string items;
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>()) {
    const std::string text = Format(item, false);
    if (!text.empty()) items.append(items.empty() ? "[" : ", ").append(text);
  }
  return items.empty() ? items : items + "]";
}

}  // namespace

bool IsDType(const c10::Argument& argument) {
  const c10::TypePtr& type = argument.real_type();
  const bool optional = type->kind() == c10::TypeKind::OptionalType;
  return (optional ? type->containedType(0) : type)->kind() == c10::TypeKind::ScalarTypeType;
}

std::optional<Draw> Draw::Of(const OpTraits& traits, Values arguments) try {
  if (!traits.draws) return std::nullopt;
  std::optional<c10::Device> device;
  Draw draw;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (value.isDouble() && value.toDouble() == 0 && traits.schema[i].name() == "dropout_p") return std::nullopt;
    if (value.isGenerator()) draw.generator = value.toGenerator();
    if (value.isDevice()) device = value.toDevice();
    if (value.isTensor() && value.toTensor().defined() && !device) device = value.toTensor().device();
  }
  if (!draw.generator.defined()) draw.generator = at::globalContext().defaultGenerator(device.value_or(c10::kCPU));
  draw.state = draw.StateNow();
  return draw;
} catch (const c10::Error&) {  // The meta device has none, and CUDA's refuses while a graph is captured.
  return std::nullopt;
}

Bytes Draw::StateNow() {
  const std::lock_guard lock(generator.mutex());
  const c10::intrusive_ptr<c10::TensorImpl> now = generator.unsafeGetGeneratorImpl()->get_state();
  const auto* first = static_cast<const uint8_t*>(now->data());
  return {first, first + now->numel()};
}

c10::IValue Unwrapped(const c10::TensorImpl& number) {
  const void* data = number.data();
  if (data == nullptr) return {};
  switch (number.dtype().toScalarType()) {
    case c10::kDouble:
      return *static_cast<const double*>(data);
    case c10::kLong:
      return *static_cast<const int64_t*>(data);
    case c10::kBool:
      return *static_cast<const bool*>(data);
    case c10::kComplexDouble:
      return *static_cast<const c10::complex<double>*>(data);
    default:
      return {};
  }
}

void DescribeArguments(const OpTraits& traits, Values arguments, const Draw* draw, Name& op) {
  uint64_t scalars = 1;
  for (const c10::IValue& value : arguments) MixValue(value, scalars);
  const uint64_t generator = draw != nullptr ? DigestOf(draw->state) : 0;
  if (op.arguments_digest == (scalars ^ generator)) return;
  std::string text;
  const auto add = [&](std::string_view name, const std::string& value) {
    text.append(text.empty() ? "" : ", ").append(name).append("=").append(value);
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = traits.schema[i];
    if (argument.name() == "layout" || argument.name() == "pin_memory") continue;
    const std::string value = Format(arguments[i], IsDType(argument));
    if (!value.empty() && value != Format(argument.default_value().value_or(c10::IValue()), IsDType(argument))) {
      add(argument.name(), value);
    }
  }
  if (text.size() > kLongestDescription)
    text = text.substr(0, kLongestDescription) + "... #" + Digits(scalars >> 32, 16);
  if (draw != nullptr) add("generator", Digits(generator >> 16, 16));
  op.arguments = std::move(text);
  op.arguments_digest = scalars ^ generator;
}

}  // namespace steptape::probe
