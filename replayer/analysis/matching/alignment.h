#pragma once

#include <vector>

#include "replayer/trace/step.h"

namespace steptape {

// Says which entry of one step is which of another. Ops are paired in order, by their results, lines, names and types,
// so that an inserted op or a renamed scope leaves the others paired. Held and logged tensors are paired by name, and
// the held ones that are left by their order, kind and shape. A gradient or an optimizer's state goes with its
// parameter, wherever it comes in the step.
class Alignment {
 public:
  // With `by_name`, ops are paired by name too, and of a gradient only the last calls, which have been reduced.
  Alignment(const Step& a, const Step& b, bool by_name = false);

  // Whether it was made for steps like these.
  bool Fits(const Step& a, const Step& b) const { return a.layout == a_ && b.layout == b_; }
  // Whether other results could not have paired the ops in another way.
  bool is_certain() const { return certain_; }
  // One step is compiled and the other is not. A compiler fuses and reorders ops, so only modules have partners.
  bool is_by_modules() const { return by_modules_; }
  // Null for what the other step lacks.
  const Entry* InB(const Entry& of_a) const { return in_b_[of_a.position]; }
  const Entry* InA(const Entry& of_b) const { return in_a_[of_b.position]; }

 private:
  void Pair(const Entry& a, const Entry& b);
  void PairOps(const Step& a, const Step& b);
  void PairModules();
  void PairWithNamed(const Entry& entry, std::string_view name);
  void PairByName(bool ops);
  void PairRenamed(const Step& a, const Step& b);
  void PairOwned();

  std::shared_ptr<const Layout> a_, b_;
  std::vector<const Entry*> in_b_, in_a_;
  bool by_name_;
  bool certain_ = true;
  bool by_modules_ = false;
};

}  // namespace steptape
