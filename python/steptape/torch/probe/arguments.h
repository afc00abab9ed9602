#pragma once

#include <ATen/core/Generator.h>

#include <optional>
#include <span>

#include "names.h"
#include "op_traits.h"
#include "tensors.h"

// What an op's result depends on besides its tensors.
namespace steptape::probe {

using Values = std::span<const c10::IValue>;

// The generator that an op draws from. Make and drop it outside a tape's lock.
struct Draw {
  at::Generator generator;
  Bytes state;

  // Nothing if the op will draw no number, or the state cannot be read.
  static std::optional<Draw> Of(const OpTraits& traits, Values arguments);
  Bytes StateNow();
};

bool IsDType(const c10::Argument& argument);

// The value of a tensor that stands for a Python number.
c10::IValue Unwrapped(const c10::TensorImpl& number);

// Sets `op.arguments` to those that differ from their defaults, as in "dim=1, eps=1e-05". Last comes "generator=" and a
// digest of its state.
void DescribeArguments(const OpTraits& traits, Values arguments, const Draw* draw, Name& op);

}  // namespace steptape::probe
