#pragma once

#include <deque>
#include <string>

#include "debug_grpc.pb.h"
#include "replayer/debugger/wire_graph.h"

namespace steptape {

// One thing that the server's side does.
struct Cue {
  enum class Outcome { kReply, kLost, kRefused, kTyped };
  std::string call;  // The one that it answers.
  Outcome outcome = Outcome::kReply;
  debugger::EventReply reply = {};
  std::string typed = {};
  // The server sends a run again until it has gone so often, or has come to this node, or a hit cancels it.
  uint64_t times = 1;
  std::string until_node = {};
  bool lasts = false;  // It is sent again after a new handshake, as a person would set a watchpoint again.
};
using Script = std::deque<Cue>;

// Reads the lines of a transcript, short commands, or both. docs/testing-a-front-end.md lists them.
Result<Script> ReadScript(const std::string& path, Trace& trace, const WireGraph& graph);

}  // namespace steptape
