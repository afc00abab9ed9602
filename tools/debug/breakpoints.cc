#include <algorithm>

#include "core/clause.h"
#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/describe.h"
#include "tools/debug/session.h"

namespace steptape::cli {
namespace {

// All of them for no text. Nothing is done unless every one exists.
Result<std::vector<int>> ParseIds(const Navigator& navigator, std::string_view text) {
  std::vector<int> ids;
  if (text.empty()) {
    for (const auto& [id, breakpoint] : navigator.breakpoints()) ids.push_back(id);
  }
  for (const std::string_view word : Split(text, " \t,")) {
    if (word.empty()) continue;
    const auto found = std::ranges::find_if(navigator.breakpoints(),
                                            [&](const auto& entry) { return entry.first == ParseInteger(word); });
    if (found == navigator.breakpoints().end())
      return Invalid("there is no breakpoint or watchpoint {}. `info breakpoints` lists them", word);
    if (std::ranges::count(ids, found->first) == 0) ids.push_back(found->first);
  }
  return ids;
}

Status Announce(const DebugSession& session, std::string_view what, const Result<int>& id) {
  STEPTAPE_TRY(id);
  PrintLine(fmt::format("{} {}: {}", what, *id, session.navigator.breakpoints().at(*id).text));
  return {};
}

void PrintBreakpoints(const Navigator& navigator) {
  if (navigator.breakpoints().empty()) return PrintLine("No breakpoints or watchpoints.");
  Table table({">ID", "TYPE", "ENABLED", "WHAT"});
  for (const auto& [id, breakpoint] : navigator.breakpoints()) {
    table.Add({std::to_string(id), std::holds_alternative<Rule>(breakpoint.what) ? "watchpoint" : "breakpoint",
               breakpoint.enabled ? "yes" : "no", breakpoint.text});
  }
  table.Print();
}

}  // namespace

Status Break(DebugSession& session, std::string_view where) {
  Navigator& navigator = session.navigator;
  if (where.empty()) {
    const Entry* op = navigator.timeline().current_op();
    if (op == nullptr) return Invalid("no op has just run here. Write break OP, or break step STEPS");
    return Announce(session, "Breakpoint", navigator.BreakAtOp(op->node->name));
  }
  const auto [word, rest] = SplitWord(where);
  if (word == "step" && !rest.empty()) return Announce(session, "Breakpoint", navigator.BreakAtStep(Unquote(rest)));
  return Announce(session, "Breakpoint", navigator.BreakAtOp(Unquote(word == "op" && !rest.empty() ? rest : where)));
}

Status Watch(DebugSession& session, std::string_view rule) {
  if (rule.empty()) return Invalid("watch needs a rule, such as nan. `help watch` lists the conditions");
  return Announce(session, "Watchpoint", session.navigator.Watch(Unquote(rule)));
}

Status Delete(DebugSession& session, std::string_view ids) {
  STEPTAPE_ASSIGN(const std::vector<int> chosen, ParseIds(session.navigator, ids));
  for (const int id : chosen) STEPTAPE_TRY(session.navigator.Delete(id));
  return {};
}

Status Enable(DebugSession& session, std::string_view ids, bool enabled) {
  STEPTAPE_ASSIGN(const std::vector<int> chosen, ParseIds(session.navigator, ids));
  for (const int id : chosen) STEPTAPE_TRY(session.navigator.Enable(id, enabled));
  return {};
}

Status InfoOn(DebugSession& session, std::string_view topic) {
  const auto is = [topic](std::string_view word) { return !topic.empty() && word.starts_with(topic); };
  if (is("breakpoints") || is("watchpoints")) {
    PrintBreakpoints(session.navigator);
  } else if (is("hits")) {
    const std::vector<Hit> hits = session.navigator.HitsInStep();
    if (hits.empty()) PrintLine("No hits in this step so far.");
    PrintHits(session, hits, hits.size());
  } else {
    return Invalid("write info breakpoints, or info hits");
  }
  return {};
}

void PrintHits(const DebugSession& session, std::span<const Hit> hits, size_t most) {
  for (const Hit& hit : hits.first(std::min(most, hits.size()))) {
    const Rule& rule = std::get<Rule>(session.navigator.breakpoints().at(hit.watchpoint).what);
    PrintLine(fmt::format("Watchpoint {}, {} in {}: {}", hit.watchpoint, Name(rule.evaluator.condition()),
                          NameWithCall(*hit.step, hit.tensor.entry(), hit.tensor.name()),
                          DescribeHit(rule, hit.verdict, hit.tensor.row().summary)));
  }
  if (hits.size() > most) PrintLine(fmt::format("and {} more (see `info hits`)", hits.size() - most));
}

}  // namespace steptape::cli
