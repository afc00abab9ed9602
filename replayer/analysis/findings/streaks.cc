#include "replayer/analysis/findings/streaks.h"

#include <fmt/format.h>

#include <utility>

namespace steptape {

void Streaks::Conclude(Conclusions& found) const {
  if (!first_) return;
  std::string& message = found.diagnoses.emplace_back(*first_).message;
  message += std::cmp_equal(span_.last - span_.first + 1, longest_)
                 ? fmt::format(" That held for {} steps in a row.", longest_)
                 : fmt::format(" That held from step {} to {}, in all {} steps that were judged.", span_.first,
                               span_.last, longest_);
  message += AndOthers(counted_.size(), "tensor");
}

}  // namespace steptape
