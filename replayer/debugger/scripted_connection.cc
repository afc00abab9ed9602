#include "replayer/debugger/scripted_connection.h"

#include "core/errors.h"

namespace steptape {
namespace {

using Reply = debugger::EventReply;

Result<Reply> OutcomeOf(const Cue& cue) {
  if (cue.outcome == Cue::Outcome::kLost)
    return MakeError(ErrorCode::kUnavailable, "the scripted debugger went away during {}", cue.call);
  if (cue.outcome == Cue::Outcome::kRefused) return Invalid("the scripted debugger refused {}", cue.call);
  return cue.reply;
}

class ScriptedConnection final : public Connection {
 public:
  ScriptedConnection(Script& script, std::stop_token stop) : script_(script), stop_(std::move(stop)) {}

  Result<Reply> SendMetadata(const debugger::Metadata& metadata) override {
    due_again_ = lasting_;
    Reply usual;
    if (!metadata.training_done()) usual.set_version_matched(!metadata.ms_version().starts_with("0."));
    return Answer(kMetadataCall, usual);
  }

  Status SendGraphs(const std::vector<std::string>& graphs) override {
    STEPTAPE_TRY(Answer(GraphCall(graphs.size())));
    return {};
  }

  Status Send(Upload upload, const Producer& produce) override {
    produce([](const google::protobuf::Message&) {});
    if (upload == Upload::kHits) current_.times = 0;
    STEPTAPE_TRY(Answer(CallOf(upload)));
    return {};
  }

  Status Announce(const debugger::Metadata& position, bool) override {
    if (!current_.until_node.empty() && current_.until_node == position.cur_node()) current_.times = 0;
    return {};
  }

  Result<Instruction> Await() override {
    if (stop_.stop_requested()) return Instruction("quit");
    if (!due_again_.empty()) return Instruction(TakeFirst(due_again_).reply);
    // On the way it passes answers to calls that were not made this time.
    while (current_.times == 0 || current_.call != kWaitCall) {
      current_ = script_.empty() ? Exit() : TakeFirst(script_);
      if (current_.lasts) lasting_.push_back(current_);
    }
    --current_.times;
    if (current_.outcome == Cue::Outcome::kTyped) return Instruction(current_.typed);
    STEPTAPE_ASSIGN(Reply command, OutcomeOf(current_));
    return Instruction(std::move(command));
  }

 private:
  static Cue Exit() {
    Cue cue = {std::string(kWaitCall)};
    cue.reply.set_exit(true);
    return cue;
  }

  static Cue TakeFirst(Script& cues) {
    Cue cue = std::move(cues.front());
    cues.pop_front();
    return cue;
  }

  Result<Reply> Answer(std::string_view call, const Reply& usual = {}) {
    return script_.empty() || script_.front().call != call ? usual : OutcomeOf(TakeFirst(script_));
  }

  Script& script_;
  const std::stop_token stop_;
  Cue current_;
  Script lasting_, due_again_;
};

}  // namespace

std::unique_ptr<Connection> ConnectToScript(Script& script, std::stop_token stop) {
  return std::make_unique<ScriptedConnection>(script, std::move(stop));
}

}  // namespace steptape
