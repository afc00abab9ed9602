#pragma once

#include "replayer/analysis/diff/diff.h"
#include "replayer/analysis/matching/alignment.h"

// Names the cause of a divergence, as far as two steps show it.
namespace steptape {

// The environments of two attempts.
struct Settings {
  const KeyValues& a;
  const KeyValues& b;

  std::vector<DiffReport::Setting> Differences() const;
  bool Differ(std::string_view key) const;
};

// What is known of two steps.
struct Comparison {
  const Alignment& alignment;
  const Settings& settings;
  bool same_start;  // They are known to begin with the same state.
};

// For two tensors that the alignment pairs, and that differ.
Divergence ExplainPair(const Tensor& a, const Tensor& b, const Comparison& comparison);
// `later`, with the cause of what it comes from.
Divergence Inherited(Divergence later, const Divergence& earlier);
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
