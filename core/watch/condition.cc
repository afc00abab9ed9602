#include "core/watch/condition.h"

#include <array>

#include "core/text.h"

namespace steptape {
namespace {

struct Description {
  std::string_view name;
  std::string_view parameters;
};

constexpr std::array<Description, kConditionCount> kConditions = {{
    {"nan", ""},
    {"inf", ""},
    {"overflow", ""},
    {"max_gt", "param"},
    {"max_lt", "param"},
    {"min_gt", "param"},
    {"min_lt", "param"},
    {"max_min_gt", "param"},
    {"max_min_lt", "param"},
    {"mean_gt", "param"},
    {"mean_lt", "param"},
    {"sd_gt", "param"},
    {"sd_lt", "param"},
    {"tensor_general_overflow", ""},
    {"tensor_initialization", "zero_percentage_ge max_gt min_lt"},
    {"tensor_too_large", "abs_mean_gt max_gt min_gt mean_gt"},
    {"tensor_too_small", "abs_mean_lt max_lt min_lt mean_lt"},
    {"tensor_all_zero", "zero_percentage_ge"},
    {"tensor_change_too_large", "abs_mean_update_ratio_gt epsilon"},
    {"tensor_change_too_small", "abs_mean_update_ratio_lt epsilon"},
    {"tensor_not_changed", "rtol atol equal_nan"},
    {"tensor_range",
     "range_start_inclusive range_end_inclusive range_percentage_lt range_percentage_gt max_min_lt max_min_gt"},
}};

}  // namespace

std::string_view Name(Condition condition) { return kConditions.at(static_cast<size_t>(condition)).name; }

std::optional<Condition> ConditionNamed(std::string_view name) {
  for (size_t i = 0; i < kConditions.size(); ++i) {
    if (kConditions[i].name == name) return static_cast<Condition>(i);
  }
  return std::nullopt;
}

std::vector<std::string> ParameterNames(Condition condition) {
  const std::string_view names = kConditions.at(static_cast<size_t>(condition)).parameters;
  if (names.empty()) return {};
  const std::vector<std::string_view> pieces = Split(names, " ");
  return {pieces.begin(), pieces.end()};
}

}  // namespace steptape
