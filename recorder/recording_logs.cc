#include "core/errors.h"
#include "core/strided.h"
#include "recorder/recording.h"
#include "schema/limits.h"

namespace steptape {
namespace {

bool IsOneNumber(const TensorView& value) {
  return ElementCount(value.shape) == 1 && NumbersPerElement(value.dtype) == 1;
}

bool IsImage(const TensorView& value) {
  const size_t rank = value.shape.size();
  const int64_t channels = rank > 2 ? value.shape[rank - 3] : 1;
  return rank >= 2 && rank <= 4 && (channels == 1 || channels == 3 || channels == 4) &&
         NumbersPerElement(value.dtype) == 1;
}

}  // namespace

void Recording::RecordLogged(const OpRecord& op) {
  const TaggedName tagged = SplitTag(op.name);
  if (tagged.name.empty()) return Lose("name", BadName(op.name));
  const TensorView& value = op.outputs[0];
  const bool readable = value.skipped.empty() && Validate(value).ok();
  LoggedAs logged_as = tagged.tag.value_or(LoggedAs::kTensor);
  const bool scalar = logged_as == LoggedAs::kScalar;
  if (readable && (scalar ? !IsOneNumber(value) : logged_as == LoggedAs::kImage && !IsImage(value))) {
    faults().Report("tag", Invalid("'{}' is {} {}, and is recorded as a plain tensor: {}", op.name, Name(value.dtype),
                                   FormatShape(value.shape),
                                   scalar ? "a scalar is one real number"
                                          : "an image is NCHW, CHW or HW, with 1, 3 or 4 channels"));
    logged_as = LoggedAs::kTensor;
  } else if (readable && scalar && !value.deferred && value.placement.empty()) {
    Event event = {.kind = EventKind::kScalar, .name = std::string(tagged.name)};
    ToDoubles(value.dtype, static_cast<const uint8_t*>(value.data), 1, &event.value);
    return RecordEvent(std::move(event));
  }
  OpRecord untagged = op;
  untagged.name = tagged.name;
  // A scalar's event holds its number, which is not at hand.
  RecordPlaced(untagged, scalar ? LoggedAs::kTensor : logged_as);
}

void Recording::RecordCheckpoint(std::string_view path, Span<NamedTensor> tensors) {
  if (path.empty() || path.size() > kMaxNameBytes) return Lose("name", BadName(path));
  Event event = {.kind = EventKind::kCheckpoint, .name = std::string(path)};
  if (!tensors.empty()) {
    const std::lock_guard lock(mutex_);
    Slot* slot = CurrentSlot();
    event.detail = fmt::format("checkpoint-{}/", slot != nullptr ? slot->checkpoints++ : 0);
  }
  for (const auto& [name, value] : tensors) {
    if (IsTemporary(name)) continue;
    Record({.name = event.detail + std::string(name), .outputs = {&value, 1}, .kind = Kind::kSaved, .keep = true});
    ++event.count;
  }
  RecordEvent(std::move(event));
}

}  // namespace steptape
