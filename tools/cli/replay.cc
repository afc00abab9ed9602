#include "replayer/debugger/replay.h"

#include <pthread.h>

#include <array>
#include <csignal>
#include <limits>
#include <thread>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/replay_prompt.h"
#include "tools/cli/terminal.h"
#include "tools/present/json.h"

namespace steptape::cli {
namespace {

// Turns Ctrl-C, SIGTERM and a closed terminal into a request to stop. Make it before any other thread starts.
class StopOnSignal {
 public:
  StopOnSignal() {
    sigemptyset(&signals_);
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&signals_, number);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    waiter_ = std::jthread([this](const std::stop_token& finished) {
      constexpr timespec kPollInterval = {0, 100'000'000};
      while (!finished.stop_requested()) {
        if (sigtimedwait(&signals_, nullptr, &kPollInterval) > 0) source_.request_stop();
      }
    });
  }
  std::stop_token token() const { return source_.get_token(); }

 private:
  sigset_t signals_{};
  std::stop_source source_;
  std::jthread waiter_;
};

}  // namespace

Result<Exit> Replay(const ReplayArguments& arguments) {
  const auto limit = [&](double seconds) {
    return std::chrono::duration<double>(arguments.wait ? std::numeric_limits<double>::infinity() : seconds);
  };
  ReplayPrompt prompt(arguments.json);
  ReplayOptions options = {
      .address = arguments.address,
      .backend = arguments.backend,
      .graph_files = arguments.graph_files,
      .connect_timeout = limit(arguments.timeout_seconds),
      .reconnect_timeout = limit(arguments.reconnect_seconds),
      .heartbeat_period = std::chrono::seconds(arguments.heartbeat_seconds),
      .script = arguments.script,
      .transcript = arguments.transcript,
      .expected_transcript = arguments.expected,
      .faults = arguments.faults,
      .seed = arguments.seed,
      .notify = [&](const std::string& message) { prompt.Notify(message); },
  };
  if (!arguments.no_prompt && arguments.script.empty()) {
    options.typed = [&] { return prompt.Poll(); };
    options.answer = [&](const Status& outcome, const Timeline& now) { prompt.Answer(outcome, now); };
  } else {
    options.answer = [](const Status& outcome, const Timeline&) {
      if (!outcome.ok()) Warn(outcome.error().message);
    };
  }
  if (arguments.version) options.versions = {*arguments.version};
  if (arguments.start_step) {
    STEPTAPE_ASSIGN(options.start_step, ParseStep(*arguments.start_step));
  }
  STEPTAPE_ASSIGN(Trace trace, OpenTrace(arguments, arguments));
  const StopOnSignal signals;
  options.stop = signals.token();
  if (arguments.wait && arguments.script.empty()) Warn("waiting for a debugger. Ctrl-C gives up");
  const Result<ReplayResult> replayed = steptape::Replay(trace, options);
  prompt.Clear();
  STEPTAPE_ASSIGN(const ReplayResult result, replayed);

  constexpr std::array<std::pair<const char*, const char*>, 4> kEndings = {
      {{"end", "The run came to its end"},
       {"debugger", "The debugger ended the session"},
       {"stop", "Stopped"},
       {"fault", "A fault ended the session"}}};
  const auto& [word, sentence] = kEndings.at(static_cast<size_t>(result.ending));
  if (arguments.json) {
    PrintJson({{"ended_by", result.difference ? "difference" : word},
               {"ms_version", result.version},
               {"last_step", result.last_step ? Json(*result.last_step) : Json()},
               {"hits_sent", result.hits_sent},
               {"steps_skipped", result.steps_skipped},
               {"difference", result.difference ? Json(ValidUtf8(*result.difference)) : Json()}});
  } else if (result.difference) {
    for (const std::string_view line : Split(*result.difference, "\n")) PrintLine(line);
  } else {
    PrintLine(fmt::format("{} {}, with {} sent.", sentence,
                          result.last_step ? fmt::format("at step {}", *result.last_step) : "before the first step",
                          Counted(result.hits_sent, "hit")));
    if (!arguments.expected.empty()) PrintLine(fmt::format("The conversation matches {}.", arguments.expected));
  }
  if (result.difference) return Exit::kFindings;
  return result.steps_skipped > 0 || !trace.gaps().empty() ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace steptape::cli
