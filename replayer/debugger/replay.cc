#include "replayer/debugger/replay.h"

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <limits>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/debugger/graph_messages.h"
#include "replayer/debugger/grpc_connection.h"
#include "replayer/debugger/scripted_connection.h"
#include "replayer/debugger/session.h"
#include "replayer/debugger/transcript.h"

namespace steptape {
namespace {

using ReplayEnding = ReplayResult::Ending;
using Deadline = std::chrono::steady_clock::time_point;
using namespace std::chrono_literals;

// One replay, over as many connections as it takes.
class Replayer {
 public:
  Replayer(const ReplayOptions& options, Debuggee& debuggee, Session::Graphs graphs, Transcript& transcript,
           std::string address, std::optional<Script> script)
      : options_(options),
        debuggee_(debuggee),
        graphs_(std::move(graphs)),
        transcript_(transcript),
        address_(std::move(address)),
        script_(std::move(script)) {}

  Status Run(ReplayResult& result) {
    for (Deadline deadline = After(options_.connect_timeout);;) {
      bool began = false;
      const Result<ReplayEnding> ending = Converse(deadline, result, began);
      if (options_.stop.stop_requested()) return {};
      if (ending.ok()) {
        result.ending = *ending;
        if (script_ && !script_->empty() && *ending == ReplayEnding::kRanToTheEnd && script_->back().call == kWaitCall)
          options_.notify("the run went past its last step, so the rest of the script was not played");
        if (!IsDisconnect(*ending) || std::isinf(debuggee_.breakdown()->absence.count())) return {};
        options_.notify(fmt::format("disconnected on purpose, for {:g} s", debuggee_.breakdown()->absence.count()));
        PauseUntil(After(debuggee_.breakdown()->absence), options_.stop);
        result.ending = ReplayEnding::kStopped;
        deadline = After(options_.connect_timeout);
      } else if (!TriesAgain(ending.error(), began, deadline)) {
        return ending.error();
      } else if (began) {
        options_.notify(ending.error().message + "; waiting for it to come back. Ctrl-C gives up");
        deadline = After(options_.reconnect_timeout);
      } else if (!script_) {
        PauseUntil(After(200ms), options_.stop);  // It took the connection, and is not ready or is going down.
      }
      debuggee_.ForgetWatchpoints();
    }
  }

 private:
  bool TriesAgain(const Error& error, bool began, Deadline deadline) const {
    if (error.code != ErrorCode::kUnavailable || (script_ && script_->empty())) return false;
    return began ? options_.reconnect_timeout > 0s : std::chrono::steady_clock::now() < deadline;
  }

  bool IsDisconnect(ReplayEnding ending) const {
    return ending == ReplayEnding::kFault && debuggee_.breakdown()->kind == Faults::Breakdown::Kind::kDisconnect;
  }

  Result<ReplayEnding> Converse(Deadline deadline, ReplayResult& result, bool& began) {
    STEPTAPE_ASSIGN(std::unique_ptr<Connection> connection,
                    script_ ? ConnectToScript(*script_, options_.stop)
                            : Connect(address_, deadline, options_.typed, options_.stop));
    connection = transcript_.Observe(std::move(connection));
    Session session(*connection, debuggee_, options_, graphs_, result);
    const Status beginning = session.Begin();
    began = beginning.ok();
    if (began && !script_)
      options_.notify(fmt::format("connected to {} as MindSpore {}; {}", address_, result.version, Whereabouts()));
    Result<ReplayEnding> ending = began ? session.Serve() : beginning.error();
    // After an error the server's session may belong to another client.
    if (ending.ok() ? !IsDisconnect(*ending) : options_.stop.stop_requested() || transcript_.difference())
      session.SayGoodbye();
    return ending;
  }

  std::string Whereabouts() const {
    const Timeline& timeline = debuggee_.timeline();
    if (timeline.current_op() != nullptr) return fmt::format("waiting in step {}", timeline.now().step);
    return timeline.at_end() ? "waiting after the last step"
                             : fmt::format("waiting before step {}", timeline.next_step().value_or(0));
  }

  const ReplayOptions& options_;
  Debuggee& debuggee_;
  const Session::Graphs graphs_;
  Transcript& transcript_;
  const std::string address_;
  std::optional<Script> script_;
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
  std::vector<std::string> inputs = {options.script, options.expected_transcript, trace.path()};
  inputs.push_back(std::filesystem::path(trace.path()) / std::filesystem::path(options.transcript).filename());
  for (const std::string& file : options.graph_files)
    inputs.insert(inputs.end(), {file, file.substr(file.find('=') + 1)});
  for (const std::string& input : inputs) {
    if (std::error_code absent; std::filesystem::equivalent(input, options.transcript, absent))
      return Invalid("the transcript would overwrite '{}', which this replay reads. Name another file", input);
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
  std::string address;
  if (options.script.empty()) {
    STEPTAPE_ASSIGN(address, ResolveAddress(options.address));
  }
  STEPTAPE_ASSIGN(Faults faults, Faults::Parse(options.faults, options.seed, trace));
  if (options.heartbeat_period == 0s && faults.concerns_heartbeats())
    return Invalid("with a heartbeat of 0 there are none to lose");
  STEPTAPE_ASSIGN(std::vector<std::string> graphs, ReadGraphFiles(options.graph_files));
  const WireGraph graph(trace, graphs.empty() ? Naming::kForServer : Naming::kAsRecorded);
  Debuggee debuggee(trace, graph, std::move(faults), options);
  if (options.start_step) STEPTAPE_TRY(debuggee.StartBefore(*options.start_step));
  std::optional<Script> script;
  if (!options.script.empty()) {
    STEPTAPE_ASSIGN(script, ReadScript(options.script, trace, graph));
  }
  STEPTAPE_ASSIGN(const auto transcript, Transcript::Open(options.transcript, options.expected_transcript));

  const auto graphs_for = [&](bool old_server) -> const std::vector<std::string>& {
    if (options.graph_files.empty()) graphs = DescribeGraphs(graph, old_server);
    return graphs;
  };
  ReplayResult result;
  const Status status = Replayer(options, debuggee, graphs_for, *transcript, address, std::move(script)).Run(result);
  if (!transcript->difference()) STEPTAPE_TRY(status);
  STEPTAPE_TRY(transcript->Close());
  result.difference = transcript->difference();
  if (!debuggee.timeline().at_start()) result.last_step = debuggee.timeline().step()->number;
  result.steps_skipped = debuggee.steps_skipped();
  return result;
}

}  // namespace steptape
