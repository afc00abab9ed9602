#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "debug_grpc.pb.h"
#include "steptape/result.h"

namespace steptape {

// The calls that stream messages to the server, apart from graphs.
enum class Upload { kTensors, kTensorBases, kTensorStatistics, kHits };

// The server's side of the debugger protocol, be it a real one or a script. A call fails with kUnavailable if the
// server is gone, and with kInvalidArgument if it is there but refused.
class Connection {
 public:
  using Writer = std::function<void(const google::protobuf::Message&)>;
  // Fills a stream by calling `write` for each message, which must be of the call's type.
  using Producer = std::function<void(const Writer& write)>;
  // A command of the server's, or a line typed at the prompt.
  using Instruction = std::variant<debugger::EventReply, std::string>;

  virtual ~Connection() = default;

  // It ends all open waits.
  virtual Result<debugger::EventReply> SendMetadata(const debugger::Metadata& metadata) = 0;
  // Takes serialized GraphProtos.
  virtual Status SendGraphs(const std::vector<std::string>& graphs) = 0;
  // Hits, even none, cancel the rest of a run.
  virtual Status Send(Upload upload, const Producer& produce) = 0;

  // WaitCMD in two halves. A wait cannot be taken back, because the server's handler would live on and swallow a
  // command. So one that a typed line interrupts stays open, beside any that are announced later. A view ends one of
  // them, and any other command all.
  // While a command is at hand no wait is needed, and only a jump is announced.
  virtual Status Announce(const debugger::Metadata& position, bool is_jump) = 0;
  virtual Result<Instruction> Await() = 0;
  // Called for a typed line that is acted on, before that.
  virtual Status NoteTyped(std::string_view /*line*/) { return {}; }
  // Gives the server time to take in what was announced, which it does not acknowledge.
  virtual void Settle() {}

  // Keeps telling the server that we are alive, while `wanted` says so on another thread, and notices if it is not.
  virtual void StartHeartbeats(std::chrono::seconds /*period*/, const std::function<bool()>& /*wanted*/) {}
};

// The names of the calls on the wire.
inline constexpr std::string_view kWaitCall = "WaitCMD";
inline constexpr std::string_view kMetadataCall = "SendMetadata";
constexpr std::string_view GraphCall(size_t graphs) { return graphs == 1 ? "SendGraph" : "SendMultiGraphs"; }
constexpr std::string_view CallOf(Upload upload) {
  constexpr std::string_view kNames[] = {"SendTensors", "SendTensorBase", "SendTensorStats", "SendWatchpointHits"};
  return kNames[static_cast<size_t>(upload)];
}

}  // namespace steptape
