#include "tools/present/json.h"

#include <fmt/core.h>

#include <cmath>

#include "replayer/trace/attempt.h"
#include "schema/fused_ops.h"

namespace steptape {
namespace {

Json SummaryJson(const Summary& summary) {
  const auto unless = [&](Summary::Unknown lacking, const Json& value) {
    return summary.lacks(lacking) ? Json() : value;
  };
  const auto number = [&](double value) {
    return summary.unknown != 0 && std::isnan(value) ? Json() : NumberJson(value);
  };
  return {{"count", summary.count},
          {"nan", summary.nan},
          {"positive_inf", summary.positive_inf},
          {"negative_inf", summary.negative_inf},
          {"zero", unless(Summary::kSignCounts, summary.zero)},
          {"negative", unless(Summary::kSignCounts, summary.negative)},
          {"min", number(summary.min)},
          {"max", number(summary.max)},
          {"mean", number(summary.mean)},
          {"abs_mean", number(summary.abs_mean)},
          {"std", number(summary.deviation)},
          {"l2", number(summary.l2())},
          // Text: many parsers keep only 53 bits.
          {"fingerprint", unless(Summary::kFingerprint, fmt::format("{:016x}", summary.fingerprint))},
          {"non_finite_counted", !summary.lacks(Summary::kNonFiniteCounts)}};
}

}  // namespace

Json NumberJson(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

Json StepJson(int64_t step) { return step == kInitialStep ? Json("initial") : Json(step); }

Place PlaceFrom(const Json& json) {
  const auto text = [&](const char* key) {
    return json.contains(key) && json[key].is_string() ? json[key].get<std::string>() : "";
  };
  return {.step = json["step"].is_number() ? json["step"].get<int64_t>() : kInitialStep,
          .attempt = json["attempt"],
          .rank = json["rank"].is_number() ? json["rank"].get<uint32_t>() : 0,
          .tensor = text("tensor"),
          .call = json["call"],
          .op_type = text("op_type"),
          .scope = text("scope"),
          .phase = PhaseNamed(text("phase")).value_or(Phase::kForward),
          .source = text("source"),
          .whole = json["rank"].is_null(),
          .lines = {text("source_text"), text("user_source"), text("user_source_text")},
          .graph = text("graph")};
}

std::string FormatError(const Json& number) {
  if (number.is_number()) return fmt::format("{:.2e}", number.get<double>());
  return number.is_string() ? number.get<std::string>() : "";
}

Json PlaceJson(const Place& place) {
  return {{"step", StepJson(place.step)},
          {"attempt", place.attempt},
          {"rank", place.whole ? Json() : Json(place.rank)},
          {"tensor", place.tensor},
          {"call", place.call},
          {"op_type", place.op_type},
          {"scope", place.scope},
          {"phase", Name(place.phase)},
          {"source", place.source},
          {"source_text", place.lines.text},
          {"user_source", place.lines.user_source},
          {"user_source_text", place.lines.user_text},
          {"graph", place.graph}};
}

Json FusedJson(const SourceLines& lines) {
  Json ops = Json::array();
  for (const FusedOp& op : FusedOps(lines.fused))
    ops.push_back({{"op_type", op.type}, {"scope", op.scope}, {"source", op.source}, {"source_text", op.source_text}});
  return ops;
}

Json MeaningJson(const Node& node) {
  const Meaning& meaning = node.meaning;
  const auto flag = [](Flag stated) { return stated == Flag::kUnknown ? Json() : Json(stated == Flag::kYes); };
  return {{"effects", NamesOf(meaning.effects)},
          {"role", node.Is(TensorRole::kNone) ? Json() : Json(Name(meaning.role))},
          {"owner", node.owner.empty() ? Json() : Json(node.owner)},
          {"trainable", flag(meaning.trainable)},
          {"optimizer", meaning.optimizer < 0 ? Json() : Json(meaning.optimizer)},
          {"group", node.kind == Kind::kParameter && meaning.optimizer >= 0 ? Json(meaning.group) : Json()},
          {"training", flag(meaning.training)}};
}

Json TensorJson(const Tensor& tensor) {
  Json json = PlaceJson(tensor.place());
  const bool recorded = tensor.summary() != nullptr;
  const std::optional<Change>& change = tensor.row().change;
  json["kind"] = Name(tensor.node().kind);
  json["dtype"] = recorded ? Json(Name(tensor.row().dtype)) : Json();
  json["shape"] = recorded ? Json(std::vector(tensor.shape().begin(), tensor.shape().end())) : Json();
  json["strides"] =
      tensor.strides().empty() ? Json() : Json(std::vector(tensor.strides().begin(), tensor.strides().end()));
  json["meaning"] = MeaningJson(tensor.node());
  const Placement* placement = tensor.placement();
  json["placement"] = placement != nullptr ? Json(placement->text()) : Json();
  json["whole_shape"] = recorded ? Json(std::vector(tensor.whole_shape().begin(), tensor.whole_shape().end())) : Json();
  json["summary"] = recorded ? SummaryJson(*tensor.summary()) : Json();
  json["change"] = change ? Json{{"abs_mean", NumberJson(change->abs_mean)},
                                 {"abs_max", NumberJson(change->abs_max)},
                                 {"estimated", change->estimated}}
                          : Json();
  json["has_values"] = tensor.is_kept();
  if (!recorded) json["not_recorded"] = tensor.WhyNotRecorded();
  return json;
}

Json TriggerJson(const Pin& pin, uint32_t rank) {
  return {{"step", StepJson(pin.step)},
          {"attempt", pin.attempt},
          {"rank", rank},
          {"reason", pin.reason},
          {"tensor", pin.tensor.empty() ? Json() : Json(pin.tensor)}};
}

Json GapsJson(const std::vector<Gap>& gaps) {
  Json json = Json::array();
  for (const Gap& gap : gaps) {
    Json steps = Json::array();
    for (const int64_t step : gap.steps) steps.push_back(StepJson(step));
    json.push_back({{"file", gap.file},
                    {"offset", gap.offset},
                    {"bytes", gap.size},
                    {"steps", steps},
                    {"cause", gap.cause},
                    {"message", gap.Describe()}});
  }
  return json;
}

Json ThreadsJson(const std::vector<Cell>& threads) {
  Json json = Json::array();
  for (const Cell& last : threads) {
    const bool has_op = last.mark == Mark::kOpBegan || last.mark == Mark::kOpFinished;
    const auto of_op = [has_op](std::string_view text) { return has_op ? Json(text) : Json(); };
    json.push_back({{"step", StepJson(last.step)},
                    {"where", NameOfPosition(last.mark)},
                    {"op", of_op(last.name)},
                    {"op_type", of_op(last.type)},
                    {"phase", of_op(Name(last.phase))},
                    {"source", of_op(last.source)}});
  }
  return json;
}

Json KeyValuesJson(const KeyValues& pairs) {
  Json json = Json::object();
  for (const auto& [key, value] : pairs) json[key] = value;
  return json;
}

}  // namespace steptape
