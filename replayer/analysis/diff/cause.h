#pragma once

#include "replayer/analysis/diff/alignment.h"
#include "replayer/analysis/diff/diff.h"

// Names the cause of a divergence, given that all before it is equal.
namespace steptape {

// The environments of two attempts.
struct Settings {
  const KeyValues& a;
  const KeyValues& b;

  std::vector<DiffReport::Setting> Differences() const;
  bool Differ(std::string_view key) const;
};

// For two tensors that the alignment pairs, in steps that have been compared up to them.
Divergence ExplainPair(const Tensor& a, const Tensor& b, const Alignment& alignment, const Settings& settings);
// For held tensors that differ as two steps begin.
Divergence ExplainStart(const Tensor& a, const Tensor& b);
// For a held tensor that the other run lacks.
Divergence ExplainUnpaired(const Tensor& held, bool in_a, const Settings& settings);

}  // namespace steptape
