#pragma once

#include "replayer/analysis/diff/settings.h"
#include "replayer/analysis/matching/alignment.h"

// Names the cause of a divergence, as far as two steps show it.
namespace steptape {

// What is known of two steps.
struct Comparison {
  const Alignment& alignment;
  const Settings& settings;
  bool same_start;  // They are known to begin with the same state.
  // With a tolerance, a difference explains only those that are not far larger.
  bool by_size = false;
  std::optional<double> error_of_start = {};  // The largest in the state that they began with, if that is compared.
};

// Whether the error of two tensors is far more than an earlier one, or than their dtypes' rounding.
bool IsJump(double earlier_error, double error, const Tensor& a, const Tensor& b);

// For two tensors that the alignment pairs, and that differ.
Divergence ExplainPair(const Tensor& a, const Tensor& b, const Comparison& comparison);
// `later`, with the cause of what it comes from.
Divergence Inherited(Divergence later, const Divergence& earlier);
// For held tensors whose error is a jump. `found` says what the step shows, as if nothing before it had differed.
Divergence AfterSmallerErrors(Divergence found, double earlier_error);
// If each step ends in an op of its own, whose results differ. Nothing after those could show that.
std::optional<Divergence> ExplainEndings(const Step& a, const Step& b, const Alignment& alignment);
// For held tensors that differ as two steps begin.
Divergence ExplainStart(const Tensor& a, const Tensor& b);
// For a parameter as the next step gets it, where at least one of the two is a later write.
Divergence ExplainLaterWrite(const Tensor& a, const Tensor& b);
// For whole tensors of runs that are sharded differently.
Divergence ExplainResharded(const Tensor& a, const Tensor& b);
// For a held tensor that the other run lacks.
Divergence ExplainUnpaired(const Tensor& held, bool in_a, const Settings& settings);

}  // namespace steptape
