#include "tools/viewer/report_pictures.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "tools/present/words.h"

namespace steptape::viewer {
namespace {

constexpr double kLeft = 220, kWidth = 680;
constexpr size_t kLongestLabel = 34;

std::string Svg(double height, std::string_view title, std::string_view contents) {
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>)", kLeft + kWidth, height,
                     Escaped(title), contents);
}

std::string Label(double x, double y, std::string_view text, std::string_view anchor = "end") {
  const std::string shown =
      text.size() > kLongestLabel ? "…" + ValidUtf8(text.substr(text.size() - kLongestLabel)) : std::string(text);
  return fmt::format(R"(<text x="{}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, Escaped(shown));
}

std::string Rectangle(std::string_view style, size_t column, size_t columns, size_t of, double y, double height) {
  const double width = kWidth / static_cast<double>(of);
  return fmt::format(R"(<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"/>)", style,
                     kLeft + width * column, y, width * columns, height);
}

std::string ShadeOf(const Reading& reading, double baseline) {
  if ((reading.flags & Reading::kNan) != 0) return "nan";
  if ((reading.flags & Reading::kAbsent) != 0) return "absent";
  const double ratio = reading.value / baseline;
  return ratio >= 1000  ? "x1000"
         : ratio >= 100 ? "x100"
         : ratio >= 10  ? "x10"
         : ratio >= 2   ? "x2"
         : ratio <= 0.1 ? "less"
                        : "usual";
}

// A rectangle for each run of columns that have the same style, unless that is "".
std::string Runs(const std::vector<std::string>& styles, double y, double height) {
  std::string rectangles;
  for (size_t first = 0, end = 0; first < styles.size(); first = end) {
    while (end < styles.size() && styles[end] == styles[first]) ++end;
    if (!styles[first].empty()) rectangles += Rectangle(styles[first], first, end - first, styles.size(), y, height);
  }
  return rectangles;
}

}  // namespace

std::string Escaped(std::string_view text) {
  std::string escaped;
  for (const char each : Printable(text)) {
    const bool special = std::string_view("&<>\"'").find(each) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(each)) : std::string(1, each);
  }
  return escaped;
}

std::string ChartSvg(const Grid::Row& series) {
  constexpr double kTop = 22, kHeight = 70;
  double low = Summary::kNothing, high = Summary::kNothing;
  for (const Extent& cell : series.cells) {
    low = std::fmin(low, cell.min.value);
    high = std::fmax(high, cell.max.value);
  }
  const bool logarithmic = low > 0 && high > 1000 * low;
  const auto height_of = [&](double value) { return logarithmic ? std::log(value) : value / 2; };
  const auto y = [&](double value) {
    const double range = height_of(high) - height_of(low);
    return kTop + kHeight * (range > 0 ? (height_of(high) - height_of(value)) / range : 0.5);
  };
  const size_t count = series.cells.size();
  std::string contents = Rectangle("usual", 0, count, count, kTop, kHeight), line;
  for (size_t i = 0; i < count; ++i) {
    const Extent& cell = series.cells[i];
    if (cell.nan + cell.inf > 0) contents += Rectangle(cell.nan > 0 ? "nan" : "inf", i, 1, count, kTop - 5, 5);
    if (!cell.min.is_known() || !cell.max.is_known()) continue;
    const bool begins = i == 0 || !series.cells[i - 1].max.is_known();
    line += fmt::format("{}{:.1f} {:.1f}V{:.1f}", begins ? "M" : "L", kLeft + kWidth * (i + 0.5) / count,
                        y(cell.max.value), y(cell.min.value));
  }
  contents += fmt::format(R"(<path d="{}"/>)", line) +
              Label(kLeft, 12, series.label + (logarithmic ? ", log scale" : ""), "start");
  if (!std::isnan(low))
    contents += Label(kLeft - 8, kTop + 8, FormatNumber(high)) + Label(kLeft - 8, kTop + kHeight, FormatNumber(low));
  return Svg(kTop + kHeight + 6, series.label + " by step", contents);
}

std::string HeatMapSvg(const Grid& grid, StepRange steps) {
  constexpr double kRow = 14;
  std::string contents;
  double y = 0;
  for (const Grid::Row& row : grid.rows) {
    const double baseline = BaselineOf(row, Statistic::kLargest);
    std::vector<std::string> shades, infinities, partial;
    for (const Extent& cell : row.cells) {
      const Reading reading = Read(cell, Statistic::kLargest);
      shades.push_back(ShadeOf(reading, baseline));
      infinities.emplace_back(cell.inf > 0 && cell.nan == 0 ? "inf" : "");
      partial.emplace_back((reading.flags & Reading::kPartial) != 0 ? "partial" : "");
    }
    contents += Runs(shades, y, kRow - 1) + Runs(infinities, y, kRow / 2) + Runs(partial, y + kRow - 3, 2);
    y += kRow;
    contents += Label(kLeft - 8, y - 4, row.label);
  }
  contents += Label(kLeft, y + 14, fmt::format("step {}", steps.first), "start") +
              Label(kLeft + kWidth, y + 14, std::to_string(steps.last));
  return Svg(y + 20, "Layers by steps", contents);
}

}  // namespace steptape::viewer
