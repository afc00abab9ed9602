#pragma once

#include <string>
#include <vector>

#include "core/bytes.h"
#include "steptape/result.h"

// TensorBoard's event files. Each function but the last two gives one Summary.Value.
namespace steptape::convert {

struct Histogram {
  double min, max, count, sum, sum_of_squares;
  std::vector<double> right_edges;
  std::vector<double> counts;
};

std::string ScalarValue(std::string_view tag, double value);
std::string HistogramValue(std::string_view tag, const Histogram& histogram);
// `pixels` is HWC, with 1, 3 or 4 channels.
Result<std::string> ImageValue(std::string_view tag, int64_t height, int64_t width, int64_t channels, ByteSpan pixels);

// What a file begins with.
std::string VersionRecord(double seconds);
std::string SummaryRecord(double seconds, int64_t step, std::string_view value);

}  // namespace steptape::convert
