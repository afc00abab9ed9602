#include "replayer/debugger/script.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <set>

#include "core/clause.h"
#include "core/errors.h"
#include "core/text.h"
#include "core/watch/rule.h"
#include "replayer/debugger/transcript.h"
#include "replayer/debugger/wire_names.h"
#include "replayer/timeline/moment.h"

namespace steptape {
namespace {

constexpr uint64_t kForEver = std::numeric_limits<uint64_t>::max();

struct FirstComplaint final : google::protobuf::io::ErrorCollector {
  void AddError(int, int, const std::string& message) override {
    if (text.empty()) text = message;
  }
  std::string text;
};

Result<Cue> ParseReply(std::string_view text) {
  const auto [call, fields] = SplitWord(text);
  const std::array calls = {kWaitCall,
                            kMetadataCall,
                            GraphCall(1),
                            GraphCall(2),
                            CallOf(Upload::kTensors),
                            CallOf(Upload::kTensorBases),
                            CallOf(Upload::kTensorStatistics),
                            CallOf(Upload::kHits)};
  if (std::ranges::count(calls, call) == 0)
    return Invalid("there is no call '{}'.{}", call,
                   Suggest(call, std::vector<std::string>(calls.begin(), calls.end())));
  Cue cue = {std::string(call)};
  if (fields == kLostReply) cue.outcome = Cue::Outcome::kLost;
  if (fields == kRefusedReply) cue.outcome = Cue::Outcome::kRefused;
  if (fields == kEmptyReply || cue.outcome != Cue::Outcome::kReply) return cue;
  FirstComplaint complaint;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&complaint);
  parser.SetRecursionLimit(16);
  if (!parser.ParseFromString(std::string(fields), &cue.reply)) return Invalid("this is no reply: {}", complaint.text);
  return cue;
}

Cue Typed(std::string_view line) { return {std::string(kWaitCall), Cue::Outcome::kTyped, {}, std::string(line)}; }

// Turns a short command into what MindInsight sends for the same clicks.
class Translator {
 public:
  Translator(Trace& trace, const WireGraph& graph) : trace_(trace), graph_(graph) {}

  Result<Cue> Translate(std::string_view line) {
    const auto [first, rest] = SplitWord(line);
    const std::string word = Lowercase(first);
    if (word == "goto") STEPTAPE_TRY(ParseMoment(trace_, rest));
    if (word == "step" || word == "back") STEPTAPE_TRY(ParseCount(rest));
    if (word == "goto" || word == "back") return Typed(line);
    if (!rest.empty() && (word == "continue" || word == "recheck" || word == "exit"))
      return Invalid("{} takes nothing after it", word);
    Cue cue = {.call = std::string(kWaitCall), .lasts = word == "watch" || word == "unwatch"};
    if (word == "watch") {
      STEPTAPE_TRY(Watch(Unquote(rest), *cue.reply.mutable_set_cmd()));
    } else if (word == "unwatch") {
      STEPTAPE_TRY(Unwatch(rest, *cue.reply.mutable_set_cmd()));
    } else if (word == "step" || word == "continue") {
      cue.reply.mutable_run_cmd()->set_run_level("step");
      cue.reply.mutable_run_cmd()->set_run_steps(1);
      cue.times = word == "continue" ? kForEver : *ParseCount(rest);
    } else if (word == "node") {
      STEPTAPE_TRY(RunToNode(rest, cue));
    } else if (word == "recheck") {
      cue.reply.mutable_run_cmd()->set_run_level("recheck");
    } else if (word == "values" || word == "previous" || word == "shape" || word == "statistics") {
      STEPTAPE_TRY(View(word, rest, *cue.reply.mutable_view_cmd()));
    } else if (word == "exit") {
      cue.reply.set_exit(true);
    } else {
      return Invalid(
          "there is no command '{}'. There are watch, unwatch, step, continue, node, recheck, values, previous, shape, "
          "statistics, goto, back and exit",
          first);
    }
    return cue;
  }

 private:
  const WireNode* Named(std::string_view name, uint32_t call) const {
    const auto found = std::ranges::find_if(graph_.nodes(), [&](const WireNode& wire) {
      return (wire.node.name == name && wire.call_in_graph == call) || (wire.name == name && call == 0);
    });
    return found == graph_.nodes().end() ? nullptr : &*found;
  }

  // NAME[:SLOT][#CALL], by its name in the trace or on the wire.
  Result<std::pair<const WireNode*, uint32_t>> Find(std::string_view text) const {
    if (const WireNode* wire = Named(Unquote(text), 0)) return std::pair(wire, 0U);
    const auto [name, call] = SplitCall(text, nullptr);
    if (const WireNode* wire = Named(name, call.value_or(0))) return std::pair(wire, 0U);
    const std::optional<NameAndSlot> split = SplitSlot(name);
    if (const WireNode* wire = split ? Named(split->name, call.value_or(0)) : nullptr)
      return std::pair(wire, split->slot);
    return Invalid("the trace has no '{}'.{}", text, Suggest(name, Names()));
  }

  std::vector<std::string> Names() const {
    std::set<std::string> names;
    for (const WireNode& wire : graph_.nodes()) names.insert(wire.node.name);
    return {names.begin(), names.end()};
  }

  Status Watch(std::string_view text, debugger::SetCMD& command) {
    STEPTAPE_ASSIGN(const Rule rule, ParseRule(text));
    for (const WireNode& wire : graph_.nodes()) {
      if (!rule.selector.MatchesAnySlot(wire.node.name, wire.outputs.size(), wire.node.kind)) continue;
      debugger::WatchNode& node = *command.add_watch_nodes();
      node.set_node_name(wire.name);
      node.set_node_type(wire.is_parameter() ? "Parameter" : WireOpType(wire.node));
    }
    if (command.watch_nodes().empty())
      return Invalid("nothing matches '{}'.{}", rule.selector.text(), SuggestPattern(rule.selector.text(), Names()));
    debugger::WatchCondition& condition = *command.mutable_watch_condition();
    condition.set_condition(static_cast<debugger::WatchCondition::Condition>(rule.evaluator.condition()));
    for (const Parameter& given : rule.evaluator.parameters()) {
      auto& parameter = *condition.add_params();
      parameter.set_name(given.name);
      parameter.set_value(given.value);
    }
    command.set_id(++last_id_);
    return {};
  }

  Status Unwatch(std::string_view text, debugger::SetCMD& command) const {
    const std::optional<int64_t> id = ParseInteger(text);
    if (!id || *id < 1 || *id > last_id_) return Invalid("'{}' is not the number of an earlier watch line", text);
    command.set_id(static_cast<int32_t>(*id));
    command.set_delete_(true);
    return {};
  }

  Status RunToNode(std::string_view name, Cue& cue) const {
    cue.reply.mutable_run_cmd()->set_run_level("node");
    cue.reply.mutable_run_cmd()->set_node_name("");
    if (name.empty()) return {};
    STEPTAPE_ASSIGN(const auto found, Find(name));
    if (found.first->is_parameter()) return Invalid("'{}' is no op, so it never runs", name);
    cue.until_node = found.first->name;
    cue.times = kForEver;
    return {};
  }

  Status View(std::string_view what, std::string_view name, debugger::ViewCMD& command) const {
    STEPTAPE_ASSIGN(const auto found, Find(name));
    const auto [wire, slot] = found;
    debugger::TensorProto& tensor = *command.add_tensors();
    tensor.set_node_name(wire->name);
    tensor.set_slot(std::to_string(slot));
    tensor.set_iter(what == "previous" ? "prev" : "");
    tensor.set_truncate(wire->is_parameter());
    if (what == "shape") command.set_level(debugger::ViewCMD::base);
    if (what == "statistics") command.set_level(debugger::ViewCMD::statistics);
    return {};
  }

  Trace& trace_;
  const WireGraph& graph_;
  int32_t last_id_ = 0;
};

}  // namespace

Result<Script> ReadScript(const std::string& path, Trace& trace, const WireGraph& graph) {
  Script script;
  Translator translator(trace, graph);
  STEPTAPE_TRY(ForEachLine(path, kLargestTranscript, [&](std::string_view line, size_t) -> Status {
    const std::string_view rest = Trim(line.substr(1));
    if (line.starts_with('>')) return {};
    STEPTAPE_ASSIGN(Cue cue, line.starts_with('<')   ? ParseReply(rest)
                             : line.starts_with('*') ? Result<Cue>(Typed(rest))
                                                     : translator.Translate(WithoutComment(line)));
    script.push_back(std::move(cue));
    return {};
  }));
  if (script.empty()) return Invalid("'{}' holds no commands. Write one a line, such as step 3", path);
  return script;
}

}  // namespace steptape
