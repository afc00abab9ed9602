#include "tools/cli/json.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdio>

namespace steptape::cli {
namespace {

Json SummaryJson(const Summary& summary) {
  return {{"count", summary.count},
          {"nan", summary.nan},
          {"positive_inf", summary.positive_inf},
          {"negative_inf", summary.negative_inf},
          {"zero", summary.zero},
          {"negative", summary.negative},
          {"min", NumberJson(summary.min)},
          {"max", NumberJson(summary.max)},
          {"mean", NumberJson(summary.mean)},
          {"abs_mean", NumberJson(summary.abs_mean)},
          {"std", NumberJson(summary.deviation)},
          {"l2", NumberJson(summary.l2())},
          {"fingerprint", fmt::format("{:016x}", summary.fingerprint)}};  // Text: many parsers keep only 53 bits.
}

}  // namespace

Json NumberJson(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

Json StepJson(int64_t step) { return step == kInitialStep ? Json("initial") : Json(step); }

Json PlaceJson(const Place& place) {
  return {{"step", StepJson(place.step)}, {"attempt", place.attempt},   {"rank", place.rank},
          {"tensor", place.tensor},       {"call", place.call},         {"op_type", place.op_type},
          {"scope", place.scope},         {"phase", Name(place.phase)}, {"source", place.source}};
}

Json TensorJson(const Tensor& tensor) {
  Json json = PlaceJson(tensor.place());
  const bool recorded = tensor.summary() != nullptr;
  const std::optional<Change>& change = tensor.row().change;
  json["kind"] = Name(tensor.node().kind);
  json["dtype"] = recorded ? Json(Name(tensor.row().dtype)) : Json();
  json["shape"] = recorded ? Json(std::vector(tensor.shape().begin(), tensor.shape().end())) : Json();
  json["summary"] = recorded ? SummaryJson(*tensor.summary()) : Json();
  json["change"] =
      change ? Json{{"abs_mean", NumberJson(change->abs_mean)}, {"abs_max", NumberJson(change->abs_max)}} : Json();
  json["has_values"] = tensor.has_values();
  if (!recorded) json["not_recorded"] = tensor.WhyNotRecorded();
  return json;
}

Json KeyValuesJson(const KeyValues& pairs) {
  Json json = Json::object();
  for (const auto& [key, value] : pairs) json[key] = value;
  return json;
}

void PrintJson(const Json& json) {
  std::puts(json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace).c_str());
}

}  // namespace steptape::cli
