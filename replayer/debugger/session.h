#pragma once

#include "replayer/debugger/debuggee.h"
#include "replayer/debugger/position_report.h"
#include "replayer/debugger/replay.h"

namespace steptape {

// The conversation with one server, over one connection. It keeps `result` up to date.
class Session {
 public:
  // The graphs for a server before version 2, or for a later one.
  using Graphs = std::function<const std::vector<std::string>&(bool old_server)>;

  Session(Connection& connection, Debuggee& debuggee, const ReplayOptions& options, Graphs graphs,
          ReplayResult& result);

  // Shakes hands and sends the graphs, after which the server knows no watchpoints.
  Status Begin();
  // Carries out commands until either side ends it, or a fault does. Fails with kUnavailable only if the server is
  // gone.
  Result<ReplayResult::Ending> Serve();
  void SayGoodbye();

 private:
  PositionReport::Position Position() const { return {debuggee_.wire_step(), debuggee_.wire_node()}; }
  Result<bool> Handshake();
  Status Tolerating(const Status& sent) const;
  Status Transmit(const Debuggee::Hits& hits);
  void NoteSent(const Debuggee::Hits& hits);
  Status SendHits(const Debuggee::Hits& hits);
  // Says whether the server took any.
  Result<bool> SendHitsOfJump(Debuggee::Hits hits);
  Status Answer(const debugger::ViewCMD& view);
  // Both say how the session ends, if it does.
  Result<std::optional<ReplayResult::Ending>> Obey(const debugger::EventReply& command);
  Result<std::optional<ReplayResult::Ending>> ObeyTyped(std::string_view line);
  Status Jump(Moment moment);

  Connection& connection_;
  Debuggee& debuggee_;
  const ReplayOptions& options_;
  const Graphs graphs_;
  ReplayResult& result_;
  debugger::Metadata identity_;
  std::optional<PositionReport> report_;
  bool mismatched_ = false;
  std::string last_unreadable_;  // The server asks again and again.
};

}  // namespace steptape
