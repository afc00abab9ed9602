#pragma once

#include <nlohmann/json.hpp>

#include "replayer/trace/step.h"

// The JSON objects that the verbs and the viewer share.
namespace steptape {

using Json = nlohmann::ordered_json;

// Non-finite numbers become "nan", "inf" and "-inf".
Json NumberJson(double value);
// A number, or "initial".
Json StepJson(int64_t step);
Json PlaceJson(const Place& place);
// The way back, for a report that the worker wrote.
Place PlaceFrom(const Json& json);
// A relative error as NumberJson wrote it, like "1.20e-07". "" for null.
std::string FormatError(const Json& number);
// Its place, kind, dtype, shape, summary and change, and whether its values are kept.
Json FusedJson(const SourceLines& lines);
Json MeaningJson(const Node& node);
Json TensorJson(const Tensor& tensor);
Json TriggerJson(const Pin& pin, uint32_t rank);
Json GapsJson(const std::vector<Gap>& gaps);
// What each thread did last.
Json ThreadsJson(const std::vector<Cell>& threads);
Json KeyValuesJson(const KeyValues& pairs);

}  // namespace steptape
