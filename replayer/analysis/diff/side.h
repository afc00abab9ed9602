#pragma once

#include "replayer/analysis/matching/alignment.h"

namespace steptape {

// It begins the last of a random op's arguments.
inline constexpr std::string_view kGenerator = "generator=";

// One of two aligned steps, and the ways back through it.
struct Side {
  const Step& step;
  const Alignment& alignment;
  bool is_a;

  const char* name() const { return is_a ? "A" : "B"; }
  const Entry* Partner(const Entry& entry) const { return is_a ? alignment.InB(entry) : alignment.InA(entry); }
  Place PlaceOf(const Entry& entry) const { return Tensor(step, entry, 0).place(); }
  // Its arguments, without the state of its generator.
  std::string Scalars(const Entry& entry) const;
  std::vector<Tensor> InputsOf(const Entry& entry) const;
  bool Reads(const Entry& op, const Entry& input) const;
  bool IsExtraOp(const Entry& entry) const { return entry.node->kind == Kind::kOutput && Partner(entry) == nullptr; }

  // The earliest op that only this run has, that `entry` comes from through such ops, and that changes a value.
  const Entry* ExtraOpBehind(const Entry& entry) const;
};

}  // namespace steptape
