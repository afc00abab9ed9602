#include "tools/debug/histogram.h"

#include <algorithm>
#include <cmath>

#include "replayer/trace/number_stream.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

constexpr uint64_t kLongestBar = 40;

// Each bin has its lower edge, and the last one its upper edge too.
Result<std::vector<uint64_t>> Count(const Tensor& tensor, std::span<const double> edges) {
  const std::span<const double> inner = edges.subspan(1, edges.size() - 2);
  std::vector<uint64_t> counts(edges.size() - 1);
  STEPTAPE_TRY(ForEachNumber(tensor, [&](double number) {
    if (std::isfinite(number)) ++counts[std::ranges::upper_bound(inner, number) - inner.begin()];
  }));
  return counts;
}

}  // namespace

Status PrintHistogram(const Tensor& tensor, size_t bins) {
  const Summary& summary = *tensor.summary();
  if (summary.finite() == 0) {
    PrintLine("  (no finite numbers)");
    return {};
  }
  if (!tensor.has_values()) return tensor.ReadValues().error();
  if (summary.min == summary.max) bins = 1;
  std::vector<double> edges;
  for (size_t i = 0; i <= bins; ++i)
    edges.push_back(std::lerp(summary.min, summary.max, static_cast<double>(i) / static_cast<double>(bins)));
  STEPTAPE_ASSIGN(const std::vector<uint64_t> counts, Count(tensor, edges));
  const uint64_t most = std::max<uint64_t>(std::ranges::max(counts), 1);
  Table table({">FROM", ">TO", ">COUNT", ""});
  for (size_t i = 0; i < bins; ++i) {
    table.Add({FormatNumber(edges[i]), FormatNumber(edges[i + 1]), std::to_string(counts[i]),
               std::string((counts[i] * kLongestBar + most - 1) / most, '#')});
  }
  table.Print("  ");
  return {};
}

}  // namespace steptape::cli
