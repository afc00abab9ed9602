#include "tools/viewer/question.h"

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"

namespace steptape::viewer {
namespace {

template <typename Number, typename Field>
Status Take(const std::string& key, const std::string& text, Field& field) {
  const std::optional<int64_t> number = ParseInteger(text);
  if (!number || *number < 0 || !std::in_range<Number>(*number))
    return Invalid("{} must be a whole number from 0, and is '{}'", key, text);
  field = static_cast<Number>(*number);
  return {};
}

Status TakeAddress(std::string_view key, const std::string& text, Address& to) {
  for (const auto& [name, field] : {std::pair("rank", &to.rank), {"attempt", &to.attempt}, {"call", &to.call}}) {
    if (key == name) return Take<uint32_t>(name, text, *field);
  }
  if (key == "step") {
    STEPTAPE_ASSIGN(to.step, ParseStep(text));
  }
  for (const auto& [name, field] : {std::pair("steps", &to.steps), {"tensor", &to.tensor}, {"slice", &to.slice}}) {
    if (key == name) *field = text;
  }
  if (key == "recompute") to.recompute = text == "1";
  return {};
}

Status Take(const std::string& key, const std::string& text, Question& to) {
  if (key.starts_with("a_") || key.starts_with("b_"))
    return TakeAddress(key.substr(2), text, key[0] == 'a' ? to.a : to.b);
  STEPTAPE_TRY(TakeAddress(key, text, to));
  if (key == "row" || key == "column") return Take<uint64_t>(key, text, key == "row" ? to.row : to.column);
  for (const auto& [name, field] : {std::pair("first", &to.first), {"last", &to.last}}) {
    if (key != name) continue;
    STEPTAPE_ASSIGN(*field, ParseStep(text));
  }
  for (const auto& [name, field] :
       {std::pair("pattern", &to.pattern), {"scope", &to.scope}, {"statistic", &to.statistic}, {"table", &to.table}}) {
    if (key == name) *field = text;
  }
  for (const auto& [name, field] : {std::pair("other", &to.other),
                                    {"change", &to.change},
                                    {"backward", &to.backward},
                                    {"close", &to.close},
                                    {"execute", &to.execute}}) {
    if (key == name) *field = text == "1";
  }
  if (key == "transposed") to.transposed = text == "1";
  if (key == "watch") to.rules.push_back(text);
  return {};
}

}  // namespace

Result<Question> Question::Parse(const std::multimap<std::string, std::string>& parameters) {
  Question question;
  question.b.other = true;
  for (const auto& [key, text] : parameters) STEPTAPE_TRY(Take(key, text, question));
  return question;
}

}  // namespace steptape::viewer
