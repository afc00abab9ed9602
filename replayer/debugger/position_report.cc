#include "replayer/debugger/position_report.h"

#include "core/errors.h"

namespace steptape {
namespace {

// The server has ten threads, and heartbeats and answers need some.
constexpr int kMostOpenWaits = 7;
// The server shows a name that it does not know as no node.
constexpr std::string_view kNoNodeName = "(no node)";
constexpr std::string_view kDetour = "(rewinding)";

}  // namespace

Status PositionReport::Report(const Position& position) {
  debugger::Metadata message = identity_;
  message.set_cur_step(position.step);
  message.set_cur_node(position.node);
  reported_ = position;
  ++open_waits_;
  return connection_.Announce(message, jumping_);
}

Status PositionReport::Announce(const Position& position) {
  if (disguised_ != position) disguised_.reset();
  if (step_with_hits_ == kComing) step_with_hits_ = position.step;
  Status reported = Report(disguised_ ? Position{position.step, std::string(kNoNodeName)} : position);
  jumping_ = false;
  return reported;
}

void PositionReport::NoteCommand(const debugger::EventReply& command) {
  open_waits_ = command.has_view_cmd() ? open_waits_ - 1 : 0;
}

bool PositionReport::NeedsDetour(const Position& position) const {
  if (position.step > reported_.step) return false;
  return position.step == reported_.step || server_has_hits() ||
         (position.node == reported_.node && !position.node.empty());
}

bool PositionReport::CanJumpTo(const Position& position) const {
  return open_waits_ + (NeedsDetour(position) ? 2 : 1) <= kMostOpenWaits;
}

// The server starts its calls in order, so once it has answered this one it has begun on every wait.
Status PositionReport::CatchUp() {
  STEPTAPE_TRY(connection_.Send(Upload::kHits, [](const Connection::Writer&) {}));
  connection_.Settle();
  return {};
}

Status PositionReport::PrepareJump(const Position& position) {
  STEPTAPE_TRY(CatchUp());
  jumping_ = true;
  disguised_.reset();
  if (NeedsDetour(position)) {
    STEPTAPE_TRY(Report({position.step - 1, std::string(kDetour)}));
    STEPTAPE_TRY(CatchUp());
  } else if (position.step < reported_.step && position.node == reported_.node) {
    disguised_ = position;
  }
  step_with_hits_ = kNone;
  return {};
}

}  // namespace steptape
