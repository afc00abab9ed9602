#include "tools/terminal/terminal.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/step_set.h"
#include "core/text.h"
#include "core/watch/condition.h"
#include "replayer/trace/step.h"

namespace steptape::cli {
namespace {

constexpr std::chrono::milliseconds kProgressInterval{250};

size_t Width(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (static_cast<uint8_t>(byte) & 0xC0) != 0x80; });
}

}  // namespace

void PrintLine(std::string_view line) { std::puts(Printable(line).c_str()); }

void PrintJson(const nlohmann::ordered_json& json) {
  std::puts(json.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::ordered_json::error_handler_t::replace).c_str());
}

void Warn(std::string_view message) {
  std::fflush(stdout);
  std::fprintf(stderr, "steptape: %s\n", Printable(message).c_str());
}

std::string DescribeConditions() {
  std::vector<std::string> lines;
  for (int i = 0; i < kConditionCount; ++i) {
    const auto condition = static_cast<Condition>(i);
    const std::string parameters = Join(ParameterNames(condition), ", ");
    lines.push_back(fmt::format("  {}{}", Name(condition), parameters.empty() ? "" : "(" + parameters + ")"));
  }
  return Join(lines, "\n");
}

void PrintGaps(const std::vector<Gap>& gaps) {
  constexpr size_t kMostListed = 50;
  if (gaps.empty()) return;
  Table table({"FILE", "BYTES", "STEPS", "CAUSE"});
  for (const Gap& gap : std::span(gaps).first(std::min(kMostListed, gaps.size()))) {
    table.Add({gap.file.substr(gap.file.rfind('/') + 1),
               gap.size > 0     ? fmt::format("{}-{}", gap.offset, gap.offset + gap.size - 1)
               : gap.offset > 0 ? fmt::format("{}-", gap.offset)
                                : "",
               gap.steps.empty() ? "" : FormatSteps(gap.steps), gap.cause});
  }
  PrintLine();
  table.Print("  ");
  if (gaps.size() > kMostListed) PrintLine(fmt::format("  and {} more (see --json)", gaps.size() - kMostListed));
}

void Table::Add(std::vector<std::string> row) {
  row.resize(headings_.size());
  for (std::string& cell : row) cell = Printable(cell);
  rows_.push_back(std::move(row));
}

void Table::PrintScreenful(bool all) && {
  const size_t left_out = all ? 0 : size() - std::min(size(), kScreenful);
  rows_.resize(size() - left_out);
  Print();
  if (left_out > 0) PrintLine(fmt::format("And {} more. Narrow the pattern, or add --all.", left_out));
}

void Table::Print(std::string_view indent) const {
  std::vector<size_t> widths(headings_.size());
  std::vector<std::string> head;
  for (size_t column = 0; column < headings_.size(); ++column) {
    head.push_back(headings_[column].substr(headings_[column].starts_with('>') ? 1 : 0));
    for (const auto& row : rows_) widths[column] = std::max(widths[column], Width(row[column]));
    if (widths[column] > 0) widths[column] = std::max(widths[column], head.back().size());
  }
  const auto print = [&](const std::vector<std::string>& row) {
    std::string line(indent);
    for (size_t column = 0; column < row.size(); ++column) {
      if (widths[column] == 0) continue;
      const std::string padding(widths[column] - Width(row[column]), ' ');
      line += (headings_[column].starts_with('>') ? padding + row[column] : row[column] + padding) + "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    if (!line.empty()) PrintLine(line);
  };
  print(head);
  std::ranges::for_each(rows_, print);
}

Progress::Progress(std::string unit)
    : unit_(std::move(unit)),
      on_terminal_(isatty(STDERR_FILENO) != 0),
      next_(std::chrono::steady_clock::now() + 2 * kProgressInterval) {}

std::function<void(uint64_t, uint64_t)> Progress::callback() {
  return [this](uint64_t done, uint64_t total) { Update(done, total); };
}

void Progress::Clear() {
  if (std::exchange(shown_, false)) std::fputs("\r\033[K", stderr);
}

void Progress::Update(uint64_t done, uint64_t total) {
  if (!on_terminal_ || std::chrono::steady_clock::now() < next_) return;
  next_ = std::chrono::steady_clock::now() + kProgressInterval;
  shown_ = true;
  std::fputs(fmt::format("\r\033[K{} of {} {}", done, total, unit_).c_str(), stderr);
}

}  // namespace steptape::cli
