#include "replayer/debugger/grpc_connection.h"

#include <grpcpp/completion_queue.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <deque>
#include <list>
#include <set>
#include <thread>

#include "core/errors.h"
#include "debug_grpc.grpc.pb.h"
#include "replayer/debugger/broadcast.h"
#include "replayer/debugger/pause.h"
#include "replayer/debugger/tensor_messages.h"

namespace steptape {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::system_clock;
using Stub = debugger::EventListener::Stub;
using Reply = debugger::EventReply;

constexpr auto kHandshakeTimeout = 30s;
constexpr auto kGoodbyeTimeout = 2s;
// The server can take minutes over a large tensor. Heartbeats notice a dead one much sooner.
constexpr auto kStreamTimeout = 15min;
// Graphs go before the first heartbeat, so they get a limit that fits their size.
constexpr auto kGraphTimeoutPerMiB = 30s;
constexpr auto kPollInterval = 50ms;
constexpr auto kSettlingTime = 200ms;
constexpr auto kBroadcastTimeout = 10s;
constexpr int kMissedBeatsAllowed = 3;
// More often than every five minutes, a gRPC server takes pings for abuse.
constexpr int kKeepAliveMs = 6 * 60 * 1000;

class GrpcConnection final : public Connection {
 public:
  GrpcConnection(std::string address, std::shared_ptr<grpc::Channel> channel, Keyboard keyboard,
                 const std::stop_token& stop)
      : address_(std::move(address)),
        channel_(std::move(channel)),
        stub_(debugger::EventListener::NewStub(channel_)),
        keyboard_(std::move(keyboard)),
        stop_(stop),
        on_stop_(stop, [this] {
          Abort({ErrorCode::kUnavailable, "the replay was stopped"});
        }) {}

  ~GrpcConnection() override {
    heart_.request_stop();
    Abort({ErrorCode::kUnavailable, "the connection was closed"});
    finished_waits_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; finished_waits_.Next(&tag, &ok);) continue;
  }

  Result<Reply> SendMetadata(const debugger::Metadata& metadata) override {
    const bool goodbye = metadata.training_done();
    Call call(*this, goodbye ? "the goodbye" : "the handshake", goodbye ? kGoodbyeTimeout : kHandshakeTimeout,
              /*abortable=*/!goodbye);
    Result<Reply> reply = call.Finish(stub_->SendMetadata(&call.context, metadata, &call.reply));
    while (!goodbye && !waits_.empty() && NextOutcome(kBroadcastTimeout)) continue;
    commands_.clear();
    return reply;
  }

  Status SendGraphs(const std::vector<std::string>& graphs) override {
    size_t bytes = 0;
    for (const std::string& graph : graphs) bytes += graph.size();
    const auto produce = [&](const Writer& write) {
      debugger::Chunk chunk;
      for (const std::string& graph : graphs) {
        for (size_t done = 0; done < graph.size(); done += kLargestPayload) {
          chunk.set_buffer(graph.substr(done, kLargestPayload));
          chunk.set_finished(done + kLargestPayload >= graph.size());
          write(chunk);
        }
      }
    };
    return Stream("the graph", graphs.size() == 1 ? &Stub::SendGraph : &Stub::SendMultiGraphs, produce,
                  kGraphTimeoutPerMiB * (1 + (bytes >> 20)));
  }

  Status Send(Upload upload, const Producer& produce) override {
    switch (upload) {
      case Upload::kTensors:
        return Stream("a tensor's values", &Stub::SendTensors, produce);
      case Upload::kTensorBases:
        return Stream("a tensor's shape", &Stub::SendTensorBase, produce);
      case Upload::kTensorStatistics:
        return Stream("a tensor's statistics", &Stub::SendTensorStats, produce);
      case Upload::kHits:
        break;
    }
    std::erase_if(commands_, [](const Reply& command) { return command.has_run_cmd(); });
    return Stream("the watchpoint hits", &Stub::SendWatchpointHits, produce);
  }

  Status Announce(const debugger::Metadata& position, bool is_jump) override {
    if (!commands_.empty() && !is_jump) return {};
    Wait& wait = waits_.emplace_back(*this);
    wait.reader = stub_->AsyncWaitCMD(&wait.call.context, position, &finished_waits_);
    wait.reader->Finish(&wait.call.reply, &wait.status, &wait);
    return {};
  }

  Result<Instruction> Await() override {
    while (!stop_.stop_requested()) {
      if (commands_.empty()) Collect(kPollInterval);
      if (std::optional<std::string> line = keyboard_ ? keyboard_() : std::nullopt)
        return Instruction(*std::move(line));
      if (failure_ && !stop_.stop_requested()) return *failure_;
      if (commands_.empty()) continue;
      Instruction command = std::move(commands_.front());
      commands_.pop_front();
      return command;
    }
    return Instruction("quit");
  }

  void Settle() override { Collect(kSettlingTime); }

  void StartHeartbeats(std::chrono::seconds period, const std::function<bool()>& wanted) override {
    heart_ = std::jthread([this, period, wanted](const std::stop_token& stop) {
      // The first always goes, because only that makes the server expect more.
      for (int sent = 0, missed = 0; !stop.stop_requested();) {
        const auto next = After(period);
        if (sent == 0 || wanted()) {
          const Result<Reply> reply = SendHeartbeat(period);
          sent = 1;
          missed = !reply.ok() && reply.error().code == ErrorCode::kUnavailable ? missed + 1 : 0;
          if (missed > kMissedBeatsAllowed) return Abort(reply.error());
        }
        PauseUntil(next, stop);
      }
    });
  }

 private:
  // One call, which Abort can cancel while it lasts.
  class Call {
   public:
    Call(GrpcConnection& owner, const char* what, std::optional<std::chrono::milliseconds> timeout,
         bool abortable = true)
        : owner_(owner), what_(what) {
      if (timeout) context.set_deadline(Clock::now() + *timeout);
      if (!abortable) return;
      // gRPC would connect again unasked, to a new server that knows nothing of this replay.
      if (owner_.channel_->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_READY) owner_.Abort(Lost());
      const std::lock_guard lock(owner_.mutex_);
      if (owner_.aborted_) context.TryCancel();
      owner_.calls_.insert(&context);
    }
    ~Call() {
      const std::lock_guard lock(owner_.mutex_);
      owner_.calls_.erase(&context);
    }

    Result<Reply> Finish(const grpc::Status& status) {
      if (status.ok()) return std::move(reply);
      if (status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::CANCELLED) owner_.Abort(Lost());
      const std::lock_guard lock(owner_.mutex_);
      if (owner_.aborted_) return *owner_.aborted_;
      if (status.error_code() == grpc::DEADLINE_EXCEEDED)
        return MakeError(ErrorCode::kUnavailable, "the debugger at {} did not answer {} in time", owner_.address_,
                         what_);
      return Invalid("the server at {} refused {}: {} (gRPC status {})", owner_.address_, what_, status.error_message(),
                     static_cast<int>(status.error_code()));
    }

    grpc::ClientContext context;
    Reply reply;

   private:
    Error Lost() const { return MakeError(ErrorCode::kUnavailable, "the debugger at {} went away", owner_.address_); }

    GrpcConnection& owner_;
    const char* what_;
  };

  struct Wait {
    explicit Wait(GrpcConnection& owner) : call(owner, "the wait for a command", std::nullopt) {}
    Call call;
    grpc::Status status;
    std::unique_ptr<grpc::ClientAsyncResponseReader<Reply>> reader;
  };

  // Makes the calls in progress, and all later ones, fail with `reason`.
  void Abort(const Error& reason) {
    const std::lock_guard lock(mutex_);
    if (!aborted_) aborted_ = reason;
    for (grpc::ClientContext* call : calls_) call->TryCancel();
  }

  template <typename Message>
  Status Stream(const char* what,
                std::unique_ptr<grpc::ClientWriter<Message>> (Stub::*method)(grpc::ClientContext*, Reply*),
                const Producer& produce, std::chrono::milliseconds timeout = kStreamTimeout) {
    Call call(*this, what, timeout);
    const auto writer = (*stub_.*method)(&call.context, &call.reply);
    bool open = true;
    produce([&](const google::protobuf::Message& message) {
      open = open && writer->Write(dynamic_cast<const Message&>(message));
    });
    writer->WritesDone();
    STEPTAPE_ASSIGN(const Reply reply, call.Finish(writer->Finish()));
    if (reply.status() == Reply::FAILED) return Invalid("the debugger at {} refused {}", address_, what);
    return {};
  }

  Result<Reply> SendHeartbeat(std::chrono::seconds period) {
    debugger::Heartbeat beat;
    beat.set_message("steptape");
    beat.set_period(static_cast<int32_t>(period.count()));
    Call call(*this, "a heartbeat", period);
    return call.Finish(stub_->SendHeartbeat(&call.context, beat, &call.reply));
  }

  // The outcome of a wait that ends in time.
  std::optional<Result<Reply>> NextOutcome(std::chrono::milliseconds timeout) {
    void* tag = nullptr;
    bool ok = false;
    if (finished_waits_.AsyncNext(&tag, &ok, Clock::now() + timeout) != grpc::CompletionQueue::GOT_EVENT) return {};
    const auto wait = std::ranges::find_if(waits_, [tag](const Wait& each) { return &each == tag; });
    Result<Reply> outcome = wait->call.Finish(wait->status);
    waits_.erase(wait);
    return outcome;
  }

  // Takes in a command, if one comes in time, together with its copies.
  void Collect(std::chrono::milliseconds timeout) {
    std::vector<Reply> replies;
    std::optional<Error> error;
    while (std::optional<Result<Reply>> outcome = NextOutcome(timeout)) {
      if (outcome->ok()) {
        replies.push_back(std::move(**outcome));
      } else {
        error = outcome->error();
      }
      if (waits_.empty() || (replies.size() == 1 && replies.front().has_view_cmd())) break;
      timeout = kBroadcastTimeout;
    }
    if (replies.empty() && error) failure_ = error;
    std::ranges::move(CommandsAmong(std::move(replies)), std::back_inserter(commands_));
  }

  const std::string address_;
  const std::shared_ptr<grpc::Channel> channel_;
  const std::unique_ptr<Stub> stub_;
  const Keyboard keyboard_;
  const std::stop_token stop_;

  std::mutex mutex_;  // For these two, which the heartbeats and a request to stop use from their threads.
  std::set<grpc::ClientContext*> calls_;
  std::optional<Error> aborted_;

  grpc::CompletionQueue finished_waits_;
  std::list<Wait> waits_;
  std::deque<Reply> commands_;
  std::optional<Error> failure_;

  const std::stop_callback<std::function<void()>> on_stop_;
  std::jthread heart_;
};

}  // namespace

Result<std::unique_ptr<Connection>> Connect(const std::string& address, std::chrono::steady_clock::time_point deadline,
                                            Keyboard keyboard, const std::stop_token& stop) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // A command to set a watchpoint lists every node that it watches.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Or it would inherit the socket of one that was given up.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 200);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  auto channel = grpc::CreateCustomChannel("dns:///" + address, grpc::InsecureChannelCredentials(), arguments);
  while (!channel->WaitForConnected(Clock::now() + 2 * kPollInterval)) {
    if (std::chrono::steady_clock::now() < deadline && !stop.stop_requested()) continue;
    return MakeError(
        ErrorCode::kUnavailable,
        "no debugger answers at {}. Start one with: mindinsight start --enable-debugger true --debugger-port {}",
        address, address.substr(address.rfind(':') + 1));
  }
  return std::unique_ptr<Connection>(
      std::make_unique<GrpcConnection>(address, std::move(channel), std::move(keyboard), stop));
}

}  // namespace steptape
