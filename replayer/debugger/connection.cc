#include "replayer/debugger/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <mutex>
#include <optional>
#include <set>

#include "core/errors.h"
#include "debug_grpc.grpc.pb.h"
#include "replayer/debugger/tensor_messages.h"

namespace steptape {
namespace {

using Clock = std::chrono::system_clock;
using Stub = debugger::EventListener::Stub;

// The server can take minutes over a large tensor. Heartbeats notice a dead one much sooner.
constexpr std::chrono::minutes kStreamTimeout{15};
// Graphs go before the first heartbeat, so they get a limit that fits their size.
constexpr std::chrono::seconds kGraphTimeoutPerMiB{30};
constexpr std::chrono::milliseconds kStopPollInterval{100};
// More often than every five minutes, a gRPC server takes pings for abuse.
constexpr int kKeepAliveMs = 6 * 60 * 1000;

}  // namespace

struct Connection::State {
  std::string address;
  std::unique_ptr<Stub> stub;
  std::mutex mutex;
  std::set<grpc::ClientContext*> calls;
  std::optional<Error> aborted;
};

// One call, which Abort can cancel while it lasts.
class Connection::Call {
 public:
  Call(State& state, const char* what, std::optional<std::chrono::milliseconds> timeout) : state_(state), what_(what) {
    if (timeout) context_.set_deadline(Clock::now() + *timeout);
    const std::lock_guard lock(state_.mutex);
    if (state_.aborted) context_.TryCancel();
    state_.calls.insert(&context_);
  }
  ~Call() {
    const std::lock_guard lock(state_.mutex);
    state_.calls.erase(&context_);
  }

  grpc::ClientContext* context() { return &context_; }
  debugger::EventReply* reply() { return &reply_; }

  Result<debugger::EventReply> Finish(const grpc::Status& status) {
    if (status.ok()) return std::move(reply_);
    const std::lock_guard lock(state_.mutex);
    if (state_.aborted) return *state_.aborted;
    switch (status.error_code()) {
      case grpc::StatusCode::DEADLINE_EXCEEDED:
        return MakeError(ErrorCode::kUnavailable, "the debugger at {} did not answer {} in time", state_.address,
                         what_);
      case grpc::StatusCode::UNAVAILABLE:
      case grpc::StatusCode::CANCELLED:
        return MakeError(ErrorCode::kUnavailable,
                         "the debugger at {} went away during {} ({}). Start it again, then replay again",
                         state_.address, what_, status.error_message());
      default:
        return Invalid("the server at {} refused {}: {} (gRPC status {})", state_.address, what_,
                       status.error_message(), static_cast<int>(status.error_code()));
    }
  }

 private:
  State& state_;
  const char* what_;
  grpc::ClientContext context_;
  debugger::EventReply reply_;
};

Connection::Connection(std::unique_ptr<State> state) : state_(std::move(state)) {}
Connection::~Connection() = default;

Result<std::unique_ptr<Connection>> Connection::Open(const std::string& address, std::chrono::milliseconds timeout,
                                                     const std::stop_token& stop) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // A command to set a watchpoint lists every node that it watches.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 200);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  const auto channel = grpc::CreateCustomChannel("dns:///" + address, grpc::InsecureChannelCredentials(), arguments);
  for (const auto deadline = Clock::now() + timeout; !channel->WaitForConnected(Clock::now() + kStopPollInterval);) {
    if (Clock::now() < deadline && !stop.stop_requested()) continue;
    return MakeError(
        ErrorCode::kUnavailable,
        "no debugger answers at {}. Start one with: mindinsight start --enable-debugger true --debugger-port {}",
        address, address.substr(address.rfind(':') + 1));
  }
  auto state = std::make_unique<State>();
  state->address = address;
  state->stub = debugger::EventListener::NewStub(channel);
  return std::unique_ptr<Connection>(new Connection(std::move(state)));
}

Result<debugger::EventReply> Connection::SendMetadata(const debugger::Metadata& metadata,
                                                      std::chrono::milliseconds timeout) {
  Call call(*state_, "the handshake", timeout);
  return call.Finish(state_->stub->SendMetadata(call.context(), metadata, call.reply()));
}

Result<debugger::EventReply> Connection::WaitForCommand(const debugger::Metadata& position) {
  Call call(*state_, "the wait for a command", std::nullopt);
  return call.Finish(state_->stub->WaitCMD(call.context(), position, call.reply()));
}

template <typename Message, typename Method>
Status Connection::Stream(const char* what, Method method, std::chrono::milliseconds timeout,
                          const Producer<Message>& produce) {
  Call call(*state_, what, timeout);
  const auto writer = (*state_->stub.*method)(call.context(), call.reply());
  bool open = true;
  produce([&](const Message& message) { open = open && writer->Write(message); });
  writer->WritesDone();
  STEPTAPE_ASSIGN(const debugger::EventReply reply, call.Finish(writer->Finish()));
  if (reply.status() == debugger::EventReply::FAILED)
    return Invalid("the debugger at {} refused {}", state_->address, what);
  return {};
}

Status Connection::SendGraphs(const std::vector<std::string>& graphs) {
  const auto method = graphs.size() == 1 ? &Stub::SendGraph : &Stub::SendMultiGraphs;
  size_t bytes = 0;
  for (const std::string& graph : graphs) bytes += graph.size();
  return Stream<debugger::Chunk>("the graph", method, kGraphTimeoutPerMiB * (1 + (bytes >> 20)),
                                 [&](const auto& write) {
                                   debugger::Chunk chunk;
                                   for (const std::string& graph : graphs) {
                                     for (size_t done = 0; done < graph.size(); done += kLargestPayload) {
                                       chunk.set_buffer(graph.substr(done, kLargestPayload));
                                       chunk.set_finished(done + kLargestPayload >= graph.size());
                                       write(chunk);
                                     }
                                   }
                                 });
}

Status Connection::SendTensors(const Producer<debugger::TensorProto>& produce) {
  return Stream("a tensor's values", &Stub::SendTensors, kStreamTimeout, produce);
}

Status Connection::SendTensorBases(const Producer<debugger::TensorBase>& produce) {
  return Stream("a tensor's shape", &Stub::SendTensorBase, kStreamTimeout, produce);
}

Status Connection::SendTensorStatistics(const Producer<debugger::TensorSummary>& produce) {
  return Stream("a tensor's statistics", &Stub::SendTensorStats, kStreamTimeout, produce);
}

Status Connection::SendHits(const std::vector<debugger::WatchpointHit>& hits) {
  return Stream<debugger::WatchpointHit>("the watchpoint hits", &Stub::SendWatchpointHits, kStreamTimeout,
                                         [&](const auto& write) {
                                           for (const debugger::WatchpointHit& hit : hits) write(hit);
                                         });
}

Status Connection::SendHeartbeat(std::chrono::seconds period) {
  debugger::Heartbeat beat;
  beat.set_message("steptape");
  beat.set_period(static_cast<int32_t>(period.count()));
  Call call(*state_, "a heartbeat", period);
  STEPTAPE_TRY(call.Finish(state_->stub->SendHeartbeat(call.context(), beat, call.reply())));
  return {};
}

void Connection::Abort(const Error& reason) {
  const std::lock_guard lock(state_->mutex);
  if (!state_->aborted) state_->aborted = reason;
  for (grpc::ClientContext* call : state_->calls) call->TryCancel();
}

}  // namespace steptape
