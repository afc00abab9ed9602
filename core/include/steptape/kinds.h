#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "steptape/api.h"

namespace steptape {

// What a tensor is to the run. The numbers are stored in traces and used by the C API.
enum class Kind : uint8_t {
  kOutput = 0,     // An op's result.
  kParameter = 1,  // A trained weight.
  kGradient = 2,   // A parameter's gradient.
  kInput = 3,      // Enters the step from outside, as the batch does.
  kState = 4,      // Lives across steps and is not trained: buffers, optimizer state.
  kLogged = 5,
  kBefore = 6,  // A parameter or state as its step began, kept by a trigger or snapshot. Rules and patterns pass it by.
  kRerun = 7,   // A step's recipe, or something that only the recipe reads. Readers do not list it.
  kSaved = 8,   // Part of a checkpoint event. Readers do not list it.
};
inline constexpr Kind kLastKind = Kind::kSaved;

constexpr bool IsListed(Kind kind) { return kind < Kind::kRerun; }

// Held tensors outlive a step. They have no place in its execution order, and one value: the one it ends with.
constexpr bool IsHeld(Kind kind) { return kind == Kind::kParameter || kind == Kind::kState || kind >= Kind::kBefore; }

// How a logged value is meant to be shown.
enum class LoggedAs : uint8_t { kScalar = 0, kTensor = 1, kHistogram = 2, kImage = 3 };

// MindSpore's way to say that: "loss[:Scalar]", and likewise [:Tensor], [:Histogram] and [:Image].
struct TaggedName {
  std::string_view name;
  std::optional<LoggedAs> tag;  // If there is none, `name` is all of the text.
};
STEPTAPE_API TaggedName SplitTag(std::string_view text);
STEPTAPE_API std::string_view TagOf(LoggedAs kind);

enum class Phase : uint8_t { kForward = 0, kBackward = 1, kRecompute = 2, kOptimizer = 3 };
inline constexpr Phase kLastPhase = Phase::kOptimizer;

STEPTAPE_API std::string_view Name(Kind kind);
STEPTAPE_API std::string_view Name(Phase phase);
STEPTAPE_API std::optional<Phase> PhaseNamed(std::string_view name);

// The state before an attempt's first step, wherever a step number is expected.
inline constexpr int64_t kInitialStep = -1;
// In place of a stream or task id.
inline constexpr int32_t kNoId = -1;
// In place of a call number: the last call before this point.
inline constexpr int32_t kLatestCall = -1;

}  // namespace steptape
