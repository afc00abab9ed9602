#pragma once

#include <limits>
#include <optional>
#include <string>

#include "replayer/debugger/connection.h"

namespace steptape {

// Keeps the server's idea of where the run stands true, also when the run jumps.
//
// The server takes a position only if its step is higher or its node is another, and clears the hits only if the step
// is higher. It ignores a lower step at the same node, and then files new values under the old step.
class PositionReport {
 public:
  struct Position {
    int32_t step = 0;
    std::string node;
    bool operator==(const Position&) const = default;
  };

  PositionReport(Connection& connection, debugger::Metadata identity)
      : connection_(connection), identity_(std::move(identity)) {}

  // For a run that has stayed, or gone forwards.
  Status Announce(const Position& position);
  void NoteCommand(const debugger::EventReply& command);
  void NoteHitsSent() { step_with_hits_ = kComing; }
  bool server_has_hits() const { return step_with_hits_ == reported_.step; }

  // False when the server has too few threads left to hold more waits. Only a new handshake helps then.
  bool CanJumpTo(const Position& position) const;
  // Cancels any run, and sees to it that the server takes `position` when it is announced, and drops its hits.
  Status PrepareJump(const Position& position);

 private:
  static constexpr int64_t kNone = std::numeric_limits<int64_t>::min(), kComing = kNone + 1;
  bool NeedsDetour(const Position& position) const;
  Status Report(const Position& position);
  Status CatchUp();

  Connection& connection_;
  const debugger::Metadata identity_;
  Position reported_;
  std::optional<Position> disguised_;  // A position that is reported with a stand-in for its node.
  int64_t step_with_hits_ = kNone;
  int open_waits_ = 0;
  bool jumping_ = false;
};

}  // namespace steptape
