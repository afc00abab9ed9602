#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "debug_grpc.pb.h"
#include "steptape/result.h"

namespace steptape {

// The calls of the debugger protocol. Thread-safe. A call fails with kUnavailable if the server is gone, and with
// kInvalidArgument if it is there but refused.
class Connection {
 public:
  // Fills a stream by calling `write` for each message.
  template <typename Message>
  using Producer = std::function<void(const std::function<void(const Message&)>& write)>;

  static Result<std::unique_ptr<Connection>> Open(const std::string& address, std::chrono::milliseconds timeout,
                                                  const std::stop_token& stop);
  ~Connection();

  Result<debugger::EventReply> SendMetadata(const debugger::Metadata& metadata, std::chrono::milliseconds timeout);
  // Blocks without limit. A wait that fails cannot be retried: the server's handler lives on and swallows a command.
  Result<debugger::EventReply> WaitForCommand(const debugger::Metadata& position);
  // Takes serialized GraphProtos.
  Status SendGraphs(const std::vector<std::string>& graphs);
  Status SendTensors(const Producer<debugger::TensorProto>& produce);
  Status SendTensorBases(const Producer<debugger::TensorBase>& produce);
  Status SendTensorStatistics(const Producer<debugger::TensorSummary>& produce);
  Status SendHits(const std::vector<debugger::WatchpointHit>& hits);
  Status SendHeartbeat(std::chrono::seconds period);

  // Makes the calls in progress, and all later ones, fail with `reason`.
  void Abort(const Error& reason);

 private:
  class Call;
  struct State;
  explicit Connection(std::unique_ptr<State> state);
  template <typename Message, typename Method>
  Status Stream(const char* what, Method method, std::chrono::milliseconds timeout, const Producer<Message>& produce);

  std::unique_ptr<State> state_;
};

}  // namespace steptape
