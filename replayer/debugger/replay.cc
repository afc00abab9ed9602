#include "replayer/debugger/replay.h"

#include <condition_variable>
#include <cstdlib>
#include <limits>
#include <thread>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/debugger/connection.h"
#include "replayer/debugger/debuggee.h"
#include "replayer/debugger/graph_messages.h"
#include "replayer/debugger/tensor_messages.h"

namespace steptape {
namespace {

using Ending = ReplayResult::Ending;
using namespace std::chrono_literals;

constexpr auto kHandshakeTimeout = 30s;
constexpr auto kGoodbyeTimeout = 2s;
constexpr auto kPauseAfterEmptyReply = 100ms;
constexpr int kMissedBeatsAllowed = 3;

// Tells the server that we are alive, and notices when it no longer is.
void Beat(const std::stop_token& stop, Connection& connection, std::chrono::seconds period) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never_notified;
  for (int missed = 0; !stop.stop_requested();) {
    const auto next = std::chrono::steady_clock::now() + period;
    const Status status = connection.SendHeartbeat(period);
    missed = !status.ok() && status.error().code == ErrorCode::kUnavailable ? missed + 1 : 0;
    if (missed > kMissedBeatsAllowed) return connection.Abort(status.error());
    never_notified.wait_until(lock, stop, next, [] { return false; });
  }
}

// The conversation with one server.
class Session {
 public:
  Session(Connection& connection, Debuggee& debuggee, const ReplayOptions& options, uint32_t rank)
      : connection_(connection), debuggee_(debuggee), options_(options) {
    identity_.set_device_name(fmt::format("{}:0", rank));
    identity_.set_backend(options.backend);
  }

  // Returns the version that the server accepted.
  Result<std::string> Handshake() {
    // The step stays 0 here wherever the replay starts: another number breaks the server's reading of values.
    debugger::Metadata hello = identity_;
    for (const std::string& version : options_.versions) {
      hello.set_ms_version(version);
      STEPTAPE_ASSIGN(const debugger::EventReply reply, connection_.SendMetadata(hello, kHandshakeTimeout));
      if (reply.status() == debugger::EventReply::OK && reply.version_matched()) return version;
    }
    return MakeError(ErrorCode::kUnsupported,
                     "the debugger accepts none of the MindSpore versions {}. Name its own with --ms-version",
                     Join(options_.versions, ", "));
  }

  Result<Ending> Serve() {
    while (true) {
      debugger::Metadata position = identity_;
      position.set_cur_step(debuggee_.wire_step());
      position.set_cur_node(debuggee_.wire_node());
      STEPTAPE_ASSIGN(const debugger::EventReply reply, connection_.WaitForCommand(position));
      if (reply.status() == debugger::EventReply::FAILED) {
        return Error{ErrorCode::kUnavailable,
                     "the debugger dropped the replay: it was reset, or another client took it over"};
      }
      if (reply.has_exit()) return Ending::kDebuggerExited;
      if (reply.has_set_cmd()) {
        debuggee_.Apply(reply.set_cmd());
      } else if (reply.has_view_cmd()) {
        STEPTAPE_TRY(Tolerating(Answer(reply.view_cmd())));
      } else if (reply.has_run_cmd()) {
        // The server forgets everything when training ends, so the last step stays on show until it asks for more.
        if (reply.run_cmd().run_level() != "recheck" && debuggee_.timeline().at_end()) return Ending::kRanToTheEnd;
        const Debuggee::Hits hits = debuggee_.Run(reply.run_cmd());
        hits_sent_ += hits.size();
        if (!hits.empty()) STEPTAPE_TRY(Tolerating(connection_.SendHits(hits)));  // Even an empty stream cancels a run.
      } else {
        std::this_thread::sleep_for(kPauseAfterEmptyReply);
      }
    }
  }

  // Thread-safe. It also releases a wait for a command.
  void SayGoodbye() const {
    debugger::Metadata goodbye = identity_;
    goodbye.set_training_done(true);
    std::ignore = connection_.SendMetadata(goodbye, kGoodbyeTimeout);
  }

  uint64_t hits_sent() const { return hits_sent_; }

 private:
  // The server fails some answers through faults of its own, and the session can go on.
  Status Tolerating(const Status& sent) const {
    if (sent.ok() || sent.error().code == ErrorCode::kUnavailable) return sent;
    options_.notify(sent.error().message);
    return {};
  }

  Status Answer(const debugger::ViewCMD& view) {
    if (view.level() == debugger::ViewCMD::base) {
      return connection_.SendTensorBases([&](const auto& write) {
        for (const auto& request : view.tensors()) write(BaseMessage(debuggee_.Find(request)));
      });
    }
    if (view.level() == debugger::ViewCMD::statistics) {
      return connection_.SendTensorStatistics([&](const auto& write) {
        for (const auto& request : view.tensors()) write(StatisticsMessage(debuggee_.Find(request)));
      });
    }
    return connection_.SendTensors([&](const auto& write) {
      for (const auto& request : view.tensors()) {
        const Status read = WriteValues(request, debuggee_.Find(request), write);
        if (!read.ok() && read.error().message != last_unreadable_)
          options_.notify(last_unreadable_ = read.error().message);
      }
    });
  }

  Connection& connection_;
  Debuggee& debuggee_;
  const ReplayOptions& options_;
  debugger::Metadata identity_;
  uint64_t hits_sent_ = 0;
  std::string last_unreadable_;  // The server asks again and again.
};

Status CheckReplayable(const Trace& trace, const ReplayOptions& options) {
  if (trace.steps().empty()) return Invalid("'{}' has no complete step to replay", trace.path());
  if (trace.steps().back() >= std::numeric_limits<int32_t>::max())
    return Invalid("the debugger cannot count to step {}", trace.steps().back());
  if (options.backend != "GPU" && options.backend != "Ascend")
    return Invalid("the backend is '{}', and must be GPU or Ascend", options.backend);
  if (options.heartbeat_period != 0s && (options.heartbeat_period < 5s || options.heartbeat_period > 1h)) {
    return Invalid("the heartbeat must be 0 for none, or 5 to 3600 seconds");
  }
  for (const std::string& version : options.versions) {
    const std::vector<std::string_view> parts = Split(version, ".");
    if (parts.size() < 2 || !ParseInteger(parts[0]) || !ParseInteger(parts[1]))
      return Invalid("'{}' is not a version like 2.3.0", version);
  }
  return {};
}

std::string_view VariableOr(const char* name, std::string_view fallback) {
  const char* value = std::getenv(name);
  return value == nullptr || Trim(value).empty() ? fallback : Trim(value);
}

}  // namespace

Result<std::string> ResolveAddress(std::string_view given) {
  std::string_view host = given, port;
  const size_t colon = given.rfind(':');
  const bool bare_ipv6 = colon != given.find(':') && !given.starts_with('[');
  if (colon != std::string_view::npos && !bare_ipv6 && !given.ends_with(']')) {
    host = given.substr(0, colon);
    port = given.substr(colon + 1);
  } else if (ParseInteger(given)) {
    std::swap(host, port);
  }
  if (host.empty()) host = VariableOr("MS_DEBUGGER_HOST", "localhost");
  const bool port_given = !port.empty();
  if (!port_given) port = VariableOr("MS_DEBUGGER_PORT", "50051");
  if (host.find_first_of("/ \t@?#") != std::string_view::npos)
    return Invalid("'{}' is not a host. Write HOST:PORT, such as localhost:50051", host);
  const std::optional<int64_t> number = ParseInteger(port);
  if (!number || *number < 1 || *number > 65535) {
    return Invalid("'{}'{} is not a port from 1 to 65535", port, port_given ? "" : " in MS_DEBUGGER_PORT");
  }
  const bool needs_brackets = host.find(':') != std::string_view::npos && !host.starts_with('[');
  return needs_brackets ? fmt::format("[{}]:{}", host, *number) : fmt::format("{}:{}", host, *number);
}

Result<ReplayResult> Replay(Trace& trace, const ReplayOptions& options) {
  STEPTAPE_TRY(CheckReplayable(trace, options));
  STEPTAPE_ASSIGN(const std::string address, ResolveAddress(options.address));
  STEPTAPE_ASSIGN(std::vector<std::string> graphs, ReadGraphFiles(options.graph_files));
  const WireGraph graph(trace, graphs.empty() ? Naming::kForServer : Naming::kAsRecorded);
  Debuggee debuggee(trace, graph, /*stops_inside_steps=*/options.backend == "GPU", options.notify);
  if (options.start_step) STEPTAPE_TRY(debuggee.timeline().SeekBefore(*options.start_step));

  ReplayResult result;
  STEPTAPE_ASSIGN(const std::unique_ptr<Connection> connection,
                  Connection::Open(address, options.connect_timeout, options.stop));
  Session session(*connection, debuggee, options, trace.rank());
  const std::stop_callback on_stop(options.stop, [&] {
    session.SayGoodbye();
    connection->Abort({ErrorCode::kUnavailable, "the replay was stopped"});
  });
  const auto converse = [&]() -> Result<Ending> {
    STEPTAPE_ASSIGN(result.version, session.Handshake());
    const bool old_server = result.version.starts_with("1.");
    if (graphs.empty()) graphs = DescribeGraphs(graph, old_server);
    STEPTAPE_TRY(connection->SendGraphs(graphs));
    options.notify(fmt::format("connected to {} as MindSpore {}; waiting before step {}", address, result.version,
                               debuggee.timeline().next_step().value_or(0)));
    std::jthread heart;
    // Version 1.3 of the server fails every heartbeat.
    if (options.heartbeat_period != 0s && !old_server)
      heart = std::jthread(Beat, std::ref(*connection), options.heartbeat_period);
    return session.Serve();
  };
  const Result<Ending> ending = converse();
  if (!options.stop.stop_requested()) {
    if (!ending.ok()) return ending.error();  // No goodbye: the session may belong to another client by now.
    result.ending = *ending;
    session.SayGoodbye();
  }
  if (!debuggee.timeline().at_start()) result.last_step = debuggee.timeline().step()->number;
  result.hits_sent = session.hits_sent();
  result.steps_skipped = debuggee.steps_skipped();
  return result;
}

}  // namespace steptape
