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

Status Take(const std::string& key, const std::string& text, Question& to) {
  for (const auto& [name, field] : {std::pair("rank", &to.rank), {"attempt", &to.attempt}, {"call", &to.call}}) {
    if (key == name) return Take<uint32_t>(key, text, *field);
  }
  if (key == "row" || key == "column") return Take<uint64_t>(key, text, key == "row" ? to.row : to.column);
  for (const auto& [name, field] : {std::pair("step", &to.step), {"first", &to.first}, {"last", &to.last}}) {
    if (key != name) continue;
    STEPTAPE_ASSIGN(*field, ParseStep(text));
  }
  for (const auto& [name, field] : {std::pair("tensor", &to.tensor),
                                    {"pattern", &to.pattern},
                                    {"scope", &to.scope},
                                    {"statistic", &to.statistic},
                                    {"slice", &to.slice}}) {
    if (key == name) *field = text;
  }
  for (const auto& [name, field] : {std::pair("other", &to.other),
                                    {"change", &to.change},
                                    {"recompute", &to.recompute},
                                    {"backward", &to.backward},
                                    {"close", &to.close}}) {
    if (key == name) *field = text == "1";
  }
  if (key == "watch") to.rules.push_back(text);
  return {};
}

}  // namespace

Result<Question> Question::Parse(const std::multimap<std::string, std::string>& parameters) {
  Question question;
  for (const auto& [key, text] : parameters) STEPTAPE_TRY(Take(key, text, question));
  return question;
}

}  // namespace steptape::viewer
