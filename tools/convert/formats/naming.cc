#include "tools/convert/formats/naming.h"

#include <algorithm>
#include <array>

namespace steptape::convert {

Phase PhaseOfOp(std::string_view scoped_name) {
  const auto has = [&](std::string_view part) { return scoped_name.find(part) != std::string_view::npos; };
  if (scoped_name.starts_with("recompute_")) return Phase::kRecompute;
  if (scoped_name.starts_with("Gradients") || scoped_name.starts_with("gradients")) return Phase::kBackward;
  const bool applies = has("/Apply") || has("_Apply") || scoped_name.starts_with("Apply");
  if (has("optimizer-") || (applies && !has("ApplyRotary"))) return Phase::kOptimizer;
  return has("Grad-op") || has("Backprop") ? Phase::kBackward : Phase::kForward;
}

bool IsOptimizerState(std::string_view parameter) {
  constexpr std::array<std::string_view, 14> kSlots = {"moments",     "moment1",   "moment2", "accum",     "accumulate",
                                                       "adam_m",      "adam_v",    "lamb_m",  "lamb_v",    "vhat",
                                                       "mean_square", "mean_grad", "exp_avg", "exp_avg_sq"};
  constexpr std::array<std::string_view, 9> kCounters = {"learning_rate", "momentum",    "global_step",
                                                         "beta1_power",   "beta2_power", "loss_scale",
                                                         "scale_sense",   "epoch_num",   "step_num"};
  const auto leads = [&](std::string_view slot) {
    return parameter.starts_with(slot) && parameter.find_first_of("._", slot.size()) == slot.size();
  };
  return std::ranges::any_of(kSlots, leads) || std::ranges::count(kCounters, parameter) > 0 ||
         parameter.find(".opt.") != std::string_view::npos;
}

Kind KindOfHeld(std::string_view parameter) {
  constexpr std::array<std::string_view, 5> kBuffers = {"moving_mean", "moving_variance", "running_mean", "running_var",
                                                        "num_batches_tracked"};
  const auto ends = [&](std::string_view buffer) { return parameter.ends_with(buffer); };
  return IsOptimizerState(parameter) || std::ranges::any_of(kBuffers, ends) ? Kind::kState : Kind::kParameter;
}

}  // namespace steptape::convert
