#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "replayer/timeline/timeline.h"

namespace steptape {

struct ReplayOptions {
  // HOST:PORT. What it leaves out comes from MS_DEBUGGER_HOST and MS_DEBUGGER_PORT, or is localhost:50051.
  std::string address = {};
  // The first step to run.
  std::optional<int64_t> start_step = {};
  // "GPU" stops at the op that hits. "Ascend" stops only when a step ends, and lets the server offer operator overflow.
  std::string backend = "GPU";
  // The MindSpore versions to claim, in turn, until the server accepts one.
  std::vector<std::string> versions = {"2.3.0", "1.3.0"};
  // "[NAME=]FILE": MindSpore graphs to show instead of the one made from the trace.
  std::vector<std::string> graph_files = {};
  // How long to wait for a server, at first and after one has gone away. Either may be infinite.
  std::chrono::duration<double> connect_timeout{5};
  std::chrono::duration<double> reconnect_timeout{60};
  // Zero for no heartbeat, or 5 seconds to an hour.
  std::chrono::seconds heartbeat_period{5};

  // Files, where not empty. A script plays the server's side, so that none is needed.
  std::string script = {};
  std::string transcript = {};
  std::string expected_transcript = {};
  // Like "disconnect at 3".
  std::vector<std::string> faults = {};
  uint64_t seed = 0;

  // Gets what a person watching should know.
  std::function<void(const std::string& message)> notify = [](const std::string&) {};
  // The prompt. `typed` gives a line if there is one, without waiting. Each line but "quit" gets one `answer`.
  std::function<std::optional<std::string>()> typed = {};
  std::function<void(const Status& outcome, const Timeline& now)> answer = [](const Status&, const Timeline&) {};
  // Ends the session early, and tells the server so.
  std::stop_token stop = {};
};

struct ReplayResult {
  enum class Ending { kRanToTheEnd, kDebuggerExited, kStopped, kFault };
  Ending ending = Ending::kStopped;
  std::string version;
  std::optional<int64_t> last_step;
  uint64_t hits_sent = 0;
  uint64_t steps_skipped = 0;  // Because they are damaged.
  // Where the conversation left the expected one, which ended it.
  std::optional<std::string> difference;
};

// Acts as the training process towards a MindInsight debugger, until either side ends the session.
Result<ReplayResult> Replay(Trace& trace, const ReplayOptions& options);

// Completes and checks ReplayOptions::address.
Result<std::string> ResolveAddress(std::string_view given);

}  // namespace steptape
