#pragma once

#include <optional>
#include <string>

#include "replayer/timeline/timeline.h"

namespace steptape::cli {

// Takes lines from standard input while a replay runs, and prints their answers.
class ReplayPrompt {
 public:
  explicit ReplayPrompt(bool json) : json_(json) {}

  // A line that is not blank, if a whole one has come. It never waits.
  std::optional<std::string> Poll();
  void Answer(const Status& outcome, const Timeline& now) const;
  void Notify(const std::string& message);
  // Takes the prompt off the screen until the next poll.
  void Clear();

 private:
  void Receive();

  bool reads_ = true;
  const bool json_;
  bool shown_ = false;
  std::string received_;
};

}  // namespace steptape::cli
