#pragma once

#include <chrono>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "tools/present/words.h"

// Output for people. Text from a trace passes through here, and comes out with its control characters escaped.
namespace steptape::cli {

void PrintLine(std::string_view line = "");
void PrintJson(const nlohmann::ordered_json& json);
// To standard error, after "steptape: ".
void Warn(std::string_view message);

// A line for each condition, with its parameters.
std::string DescribeConditions();

// A table of the first few, after an empty line.
void PrintGaps(const std::vector<Gap>& gaps);

// How many rows a listing has by default.
inline constexpr size_t kScreenful = 40;

// Aligned columns. Those that stay empty are left out.
class Table {
 public:
  // A heading that starts with '>' is aligned right, like its column. With empty headings there is no head row.
  explicit Table(std::vector<std::string> headings) : headings_(std::move(headings)) {}
  void Add(std::vector<std::string> row);
  size_t size() const { return rows_.size(); }
  void Print(std::string_view indent = "") const;
  // Prints a screenful unless `all`, and then says how to get the rest.
  void PrintScreenful(bool all) &&;

 private:
  std::vector<std::string> headings_;
  std::vector<std::vector<std::string>> rows_;
};

// A counter on standard error, if that is a terminal and the work takes a while.
class Progress {
 public:
  explicit Progress(std::string unit);
  Progress(const Progress&) = delete;
  ~Progress() { Clear(); }

  void Update(uint64_t done, uint64_t total);
  // Calls Update, for as long as this lives.
  std::function<void(uint64_t done, uint64_t total)> callback();
  // Call it before printing.
  void Clear();

 private:
  std::string unit_;
  bool on_terminal_;
  bool shown_ = false;
  std::chrono::steady_clock::time_point next_;
};

}  // namespace steptape::cli
