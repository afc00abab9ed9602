#include "replayer/debugger/session.h"

#include <map>

#include "core/clause.h"
#include "core/errors.h"
#include "core/text.h"
#include "replayer/debugger/tensor_messages.h"

namespace steptape {
namespace {

using ReplayEnding = ReplayResult::Ending;
using Outcome = std::optional<ReplayEnding>;
using Reply = debugger::EventReply;

constexpr std::string_view kVersionThatNoneAccepts = "0.1.0";
constexpr Seconds kPauseAfterEmptyReply{0.1};
constexpr std::string_view kPromptHelp =
    "goto STEP [OP], goto start and goto end jump there; back [N] goes back by steps; where; quit";

bool IsRefusal(const Status& sent) { return !sent.ok() && sent.error().code == ErrorCode::kInvalidArgument; }

// The end of the Nth step before the one on show, or the start.
Result<Moment> MomentBefore(const Trace& trace, Moment now, std::string_view text) {
  STEPTAPE_ASSIGN(const uint64_t count, ParseCount(text));
  const size_t earlier = std::ranges::lower_bound(trace.steps(), now.step) - trace.steps().begin();
  return count > earlier ? Moment() : Moment{trace.steps()[earlier - count]};
}

}  // namespace

Session::Session(Connection& connection, Debuggee& debuggee, const ReplayOptions& options, Graphs graphs,
                 ReplayResult& result)
    : connection_(connection), debuggee_(debuggee), options_(options), graphs_(std::move(graphs)), result_(result) {
  identity_.set_device_name(fmt::format("{}:0", debuggee.trace().rank()));
  identity_.set_backend(options.backend);
}

// Whether the server accepted a version.
Result<bool> Session::Handshake() {
  // The step stays 0 here wherever the replay starts: another number breaks the server's reading of values.
  debugger::Metadata hello = identity_;
  const bool on_purpose = debuggee_.faults().mismatches_version();
  for (const std::string& version :
       on_purpose ? std::vector{std::string(kVersionThatNoneAccepts)} : options_.versions) {
    hello.set_ms_version(result_.version = version);
    STEPTAPE_ASSIGN(const Reply reply, connection_.SendMetadata(hello));
    if (reply.status() == Reply::OK && reply.version_matched()) return true;
  }
  if (on_purpose) return false;
  return MakeError(ErrorCode::kUnsupported,
                   "the debugger accepts none of the MindSpore versions {}. Name its own with --ms-version",
                   Join(options_.versions, ", "));
}

Status Session::Begin() {
  STEPTAPE_ASSIGN(const bool matched, Handshake());
  mismatched_ = !matched;
  report_.emplace(connection_, identity_);
  if (mismatched_) return {};
  const bool old_server = result_.version.starts_with("1.");
  STEPTAPE_TRY(connection_.SendGraphs(graphs_(old_server)));
  // Version 1.3 of the server fails every heartbeat.
  if (options_.heartbeat_period.count() != 0 && !old_server)
    connection_.StartHeartbeats(options_.heartbeat_period, [&debuggee = debuggee_] { return debuggee.has_pulse(); });
  return {};
}

Result<ReplayEnding> Session::Serve() {
  STEPTAPE_TRY(report_->Announce(Position()));
  while (true) {
    STEPTAPE_ASSIGN(const Connection::Instruction instruction, connection_.Await());
    const Reply* command = std::get_if<Reply>(&instruction);
    STEPTAPE_ASSIGN(const Outcome outcome, command != nullptr ? Obey(*command) : ObeyTyped(std::get<1>(instruction)));
    if (outcome) return *outcome;
  }
}

void Session::SayGoodbye() {
  debugger::Metadata goodbye = identity_;
  goodbye.set_training_done(true);
  std::ignore = connection_.SendMetadata(goodbye);
}

// The server fails some answers through faults of its own, and the session can go on.
Status Session::Tolerating(const Status& sent) const {
  if (!IsRefusal(sent)) return sent;
  options_.notify(sent.error().message);
  return {};
}

Status Session::Transmit(const Debuggee::Hits& hits) {
  return connection_.Send(Upload::kHits, [&](const Connection::Writer& write) { std::ranges::for_each(hits, write); });
}

void Session::NoteSent(const Debuggee::Hits& hits) {
  result_.hits_sent += hits.size();
  report_->NoteHitsSent();
}

Status Session::SendHits(const Debuggee::Hits& hits) {
  if (hits.empty()) return {};  // Even an empty stream cancels a run.
  NoteSent(hits);
  return Tolerating(Transmit(hits));
}

// The page may have deleted a watchpoint, which the server tells only with the next run. It refuses a whole stream for
// a hit of that one, so a refusal is followed by a hit of each on its own. Each stream replaces the one before.
Result<bool> Session::SendHitsOfJump(Debuggee::Hits hits) {
  if (hits.empty()) return false;
  if (const Status sent = Transmit(hits); !IsRefusal(sent)) {
    STEPTAPE_TRY(sent);
    NoteSent(hits);
    return true;
  }
  std::map<int32_t, bool> deleted;
  for (const debugger::WatchpointHit& hit : hits) {
    if (deleted.contains(hit.id())) continue;
    const Status sent = Transmit({hit});
    if (!IsRefusal(sent)) STEPTAPE_TRY(sent);
    deleted[hit.id()] = IsRefusal(sent);
  }
  std::erase_if(hits, [&](const debugger::WatchpointHit& hit) { return deleted.at(hit.id()); });
  STEPTAPE_TRY(SendHits(hits));
  return !hits.empty();
}

Status Session::Answer(const debugger::ViewCMD& view) {
  const Upload upload = view.level() == debugger::ViewCMD::base         ? Upload::kTensorBases
                        : view.level() == debugger::ViewCMD::statistics ? Upload::kTensorStatistics
                                                                        : Upload::kTensors;
  return Tolerating(connection_.Send(upload, [&](const Connection::Writer& write) {
    for (const debugger::TensorProto& request : view.tensors()) {
      const auto [tensor, false_size] = debuggee_.Find(request);
      if (upload == Upload::kTensorBases) {
        write(BaseMessage(tensor, false_size));
      } else if (upload == Upload::kTensorStatistics) {
        write(StatisticsMessage(tensor, false_size));
      } else if (const Status read = WriteValues(request, false_size ? std::nullopt : tensor, write);
                 !read.ok() && read.error().message != last_unreadable_) {
        options_.notify(last_unreadable_ = read.error().message);
      }
    }
  }));
}

Result<Outcome> Session::Obey(const Reply& command) {
  report_->NoteCommand(command);
  // Connecting again would take the server back from the other client, and so on for ever.
  if (command.status() == Reply::FAILED)
    return Error{ErrorCode::kIo, "the debugger dropped the replay: it was reset, or another client took it over"};
  if (command.has_exit()) return Outcome(ReplayEnding::kDebuggerExited);
  if (command.has_set_cmd()) {
    debuggee_.Apply(command.set_cmd());
  } else if (command.has_view_cmd()) {
    STEPTAPE_TRY(Answer(command.view_cmd()));
  } else if (command.has_run_cmd()) {
    // The server forgets everything when training ends, so the last step stays on show until it asks for more.
    if (command.run_cmd().run_level() != "recheck" && debuggee_.timeline().at_end())
      return Outcome(ReplayEnding::kRanToTheEnd);
    const Debuggee::Hits hits = debuggee_.Run(command.run_cmd());
    if (debuggee_.breakdown()) return Outcome(ReplayEnding::kFault);
    STEPTAPE_TRY(SendHits(hits));
  } else {
    PauseUntil(After(kPauseAfterEmptyReply), options_.stop);
  }
  STEPTAPE_TRY(report_->Announce(Position()));
  return Outcome();
}

Result<Outcome> Session::ObeyTyped(std::string_view line) {
  const auto [first, rest] = SplitWord(WithoutComment(line));
  const std::string word = Lowercase(first);
  if (word == "quit" || word == "q" || word == "exit") {
    STEPTAPE_TRY(connection_.NoteTyped("quit"));
    return Outcome(ReplayEnding::kStopped);
  }
  Trace& trace = debuggee_.trace();
  Status status;
  if (word == "goto" || word == "g" || word == "back" || word == "b") {
    const Result<Moment> moment =
        word.starts_with('g') ? ParseMoment(trace, rest) : MomentBefore(trace, debuggee_.timeline().now(), rest);
    if (mismatched_) {
      status = Invalid("the debugger has refused the version, and shows nothing");
    } else if (!moment.ok()) {
      status = moment.error();
    } else if (const auto step = trace.Load(moment->step); !step.ok() && moment->step != kInitialStep) {
      status = step.error();
    } else {
      STEPTAPE_TRY(connection_.NoteTyped(line));
      STEPTAPE_TRY(Jump(*moment));
    }
  } else if (word == "where" || word == "w") {
    connection_.Settle();
  } else {
    status = Invalid("{}{}", word == "help" || word == "h" ? "" : fmt::format("there is no command '{}'. ", first),
                     kPromptHelp);
  }
  options_.answer(status, debuggee_.timeline());
  return Outcome();
}

Status Session::Jump(Moment moment) {
  STEPTAPE_ASSIGN(Debuggee::Hits hits, debuggee_.JumpTo(moment));
  if (report_->CanJumpTo(Position())) {
    const bool had_hits = report_->server_has_hits();
    STEPTAPE_TRY(report_->PrepareJump(Position()));
    STEPTAPE_ASSIGN(const bool has_hits, SendHitsOfJump(std::move(hits)));
    // MindInsight's page asks for the hits only after a run, or when there are new ones.
    if (had_hits && !has_hits && options_.script.empty())
      options_.notify("there are no hits here. MindInsight's page lists the old ones until you switch its left tab");
  } else {
    if (options_.script.empty())
      options_.notify("too many jumps without a run between them: the session starts anew, without its watchpoints");
    debuggee_.ForgetWatchpoints();
    STEPTAPE_TRY(Begin());
  }
  STEPTAPE_TRY(report_->Announce(Position()));
  connection_.Settle();
  return {};
}

}  // namespace steptape
