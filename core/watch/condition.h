#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "steptape/kinds.h"

namespace steptape {

// MindSpore's watch conditions, by their numbers on the wire. docs/watchpoints.md defines each.
enum class Condition : uint8_t {
  kNan = 0,
  kInf = 1,
  kOverflow = 2,
  kMaxGt = 3,
  kMaxLt = 4,
  kMinGt = 5,
  kMinLt = 6,
  kMaxMinGt = 7,
  kMaxMinLt = 8,
  kMeanGt = 9,
  kMeanLt = 10,
  kSdGt = 11,
  kSdLt = 12,
  kGeneralOverflow = 13,
  kInitialization = 14,
  kTooLarge = 15,
  kTooSmall = 16,
  kAllZero = 17,
  kChangeTooLarge = 18,
  kChangeTooSmall = 19,
  kNotChanged = 20,
  kRange = 21,
};
inline constexpr int kConditionCount = 22;

// The wire name, such as "tensor_too_large".
std::string_view Name(Condition condition);
std::optional<Condition> ConditionNamed(std::string_view name);
// In wire order.
std::vector<std::string> ParameterNames(Condition condition);

// Conditions 3 to 12 are named after their one comparison, whose threshold is called `param`.
constexpr bool IsSingleComparison(Condition condition) {
  return condition >= Condition::kMaxGt && condition <= Condition::kSdLt;
}
constexpr bool NeedsPreviousValue(Condition condition) {
  return condition >= Condition::kChangeTooLarge && condition <= Condition::kNotChanged;
}
// The initial state is for tensor_initialization alone, which in turn sees no other.
constexpr bool RunsIn(Condition condition, int64_t step) {
  return (step == kInitialStep) == (condition == Condition::kInitialization);
}

struct Parameter {
  std::string name;
  double value = 0;
  bool disabled = false;
};

// The bits of a hit's error code: why the condition could not be evaluated.
inline constexpr uint32_t kErrorNan = 1;
inline constexpr uint32_t kErrorInf = 2;
inline constexpr uint32_t kErrorNoPrevious = 4;
inline constexpr uint32_t kErrorNotRecorded = 16;

}  // namespace steptape
