#include "replayer/debugger/replay.h"

#include <pthread.h>

#include <array>
#include <csignal>
#include <thread>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/json.h"
#include "tools/cli/terminal.h"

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
  ReplayOptions options = {
      .address = arguments.address,
      .backend = arguments.backend,
      .graph_files = arguments.graph_files,
      .connect_timeout = std::chrono::milliseconds(static_cast<int64_t>(arguments.timeout_seconds * 1000)),
      .heartbeat_period = std::chrono::seconds(arguments.heartbeat_seconds),
      .notify = Warn};
  if (arguments.version) options.versions = {*arguments.version};
  if (arguments.start_step) {
    STEPTAPE_ASSIGN(options.start_step, ParseStep(*arguments.start_step));
  }
  STEPTAPE_ASSIGN(Trace trace, OpenTrace(arguments, arguments));
  const StopOnSignal signals;
  options.stop = signals.token();
  STEPTAPE_ASSIGN(const ReplayResult result, steptape::Replay(trace, options));

  constexpr std::array<std::pair<const char*, const char*>, 3> kEndings = {
      {{"end", "The run came to its end"}, {"debugger", "The debugger ended the session"}, {"signal", "Stopped"}}};
  const auto& [word, sentence] = kEndings.at(static_cast<size_t>(result.ending));
  if (arguments.json) {
    PrintJson({{"ended_by", word},
               {"ms_version", result.version},
               {"last_step", result.last_step ? Json(*result.last_step) : Json()},
               {"hits_sent", result.hits_sent},
               {"steps_skipped", result.steps_skipped}});
  } else {
    PrintLine(fmt::format("{} {}, with {} sent.", sentence,
                          result.last_step ? fmt::format("at step {}", *result.last_step) : "before the first step",
                          Counted(result.hits_sent, "hit")));
  }
  return result.steps_skipped > 0 || !trace.gaps().empty() ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace steptape::cli
