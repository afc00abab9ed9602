#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "steptape/api.h"

namespace steptape {

// What an op does. The numbers are those of bits, which are stored in traces and used by the C API.
enum class Effect : uint8_t {
  kPrimitive,   // It is one of the framework's own ops, so the trace has an edge for all that it reads.
  kView,        // It reads and writes no element.
  kCopy,        // It copies, casts or joins whole tensors.
  kFill,        // It writes constants, and does no arithmetic.
  kRandom,      // It draws from a generator.
  kInPlace,     // It writes to one of its arguments.
  kUpdate,      // It is an optimizer's step, or the start of an update by hand.
  kModule,      // It is the call of a module, and its outputs are what that returned.
  kCompiled,    // It is a fused kernel, which is also kPrimitive, or a whole compiled graph.
  kCollective,  // It exchanges tensors with other ranks.
  kSelect,      // It picks or rearranges elements.
  kAdd,         // It adds or subtracts.
  kMultiply,
  kDivide,
  kReciprocal,     // It divides by its only input.
  kAverage,        // It divides by a count, as the mean does.
  kLoss,           // Like mse_loss.
  kClassLoss,      // A loss whose integer input indexes the classes.
  kLookup,         // Its integer input indexes the rows of a table.
  kIgnoresNan,     // Like nansum.
  kTestsForNan,    // Like isnan.
  kLimitedDomain,  // It gives NaN for some finite arguments, as log does.
  kRectifier,
  kTanh,
  kSigmoid,
  kDetach,
  kNoGrad,             // It ran in the forward pass of training while autograd was switched off.
  kReduction,          // It is a collective that adds up what the ranks send.
  kDropout,            // It is a dropout layer or op, or one like it, which drops nothing in eval() mode.
  kRunningStatistics,  // It is a batch norm, which uses its running statistics in eval() mode.
};
inline constexpr Effect kLastEffect = Effect::kRunningStatistics;

struct Effects {
  uint32_t bits = 0;

  constexpr Effects() = default;
  constexpr Effects(std::initializer_list<Effect> effects) {
    for (const Effect effect : effects) Add(effect);
  }
  constexpr void Add(Effect effect) { bits |= uint32_t{1} << static_cast<uint8_t>(effect); }
  constexpr bool Has(Effect effect) const { return HasAny({effect}); }
  constexpr bool HasAny(Effects others) const { return (bits & others.bits) != 0; }
  bool operator==(const Effects&) const = default;
};

// The part that a tensor plays in training. Those from kMasterWeight to kSnapshot have a parameter as their owner.
enum class TensorRole : uint8_t {
  kNone = 0,
  kBatch = 1,    // An argument of the model.
  kOperand = 2,  // An op read it, and no recorded op wrote it.
  kLoss = 3,     // A logged loss.
  kBuffer = 4,
  kWeight = 5,
  kMasterWeight = 6,     // The copy that the optimizer updates.
  kGradient = 7,         // As a backward pass left it.
  kAppliedGradient = 8,  // As the optimizer got it, where that differs.
  kOptimizerState = 9,
  kLaterWrite = 10,       // The parameter after something wrote to it between its update and the next step.
  kSnapshot = 11,         // Its owner as the step began.
  kModelOutput = 12,      // What an outermost call returned.
  kCarriedGradient = 13,  // What its owner's gradient held from before an update, as a backward pass added to it.
};
inline constexpr TensorRole kLastRole = TensorRole::kCarriedGradient;

enum class Flag : uint8_t { kUnknown = 0, kNo = 1, kYes = 2 };

// What a node is to the run. The recorder adds what its kind, type and name imply.
struct Meaning {
  Effects effects = {};
  TensorRole role = TensorRole::kNone;
  Flag trainable = Flag::kUnknown;  // For a parameter.
  Flag training = Flag::kUnknown;   // For a module: whether it was in training mode.
  // For an update, and for a parameter that an optimizer has: the optimizer's number. Otherwise it is -1.
  int32_t optimizer = -1;
  int32_t group = 0;  // For such a parameter: the number of its group in that optimizer.

  bool operator==(const Meaning&) const = default;
};

STEPTAPE_API std::vector<std::string_view> NamesOf(Effects effects);
// "" for kNone.
STEPTAPE_API std::string_view Name(TensorRole role);

}  // namespace steptape
