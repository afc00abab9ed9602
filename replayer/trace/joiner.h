#pragma once

#include <deque>

#include "replayer/trace/peers.h"

namespace steptape {

// Turns one rank's steps into steps in which each split or partial tensor is the whole one. It reads the other ranks
// one at a time, so its memory does not grow with their number of tensors.
class Joiner {
 public:
  explicit Joiner(const Trace& home);

  // A tensor whose parts are missing or do not fit reads as skipped, with the reason.
  std::shared_ptr<const Step> Join(const std::shared_ptr<const Step>& own);

 private:
  class Values;

  std::shared_ptr<Values> values_;  // Joined steps hold it too.
  std::deque<std::pair<std::shared_ptr<const Step>, std::shared_ptr<const Step>>> recent_;
};

}  // namespace steptape
