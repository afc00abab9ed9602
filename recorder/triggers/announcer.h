#pragma once

#include <string>

#include "schema/model.h"
#include "steptape/recorder.h"

namespace steptape {

// Words the one line that a trigger prints: where it fired, what is held, and what to run next.
class Announcer {
 public:
  Announcer(std::string path, const SegmentInfo& info);

  std::string OfRule(const Trigger& trigger) const;
  std::string OfReason(std::string_view reason, int64_t step) const;
  const std::string& path() const { return path_; }

 private:
  std::string path_;
  std::string on_rank_;
  // They choose this attempt too, since a restart may replace its steps before anyone looks.
  std::string arguments_;
};

}  // namespace steptape
