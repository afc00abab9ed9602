#include "replayer/overview/layers.h"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_set>

namespace steptape {
namespace {

constexpr std::string_view kSeparators = "./";
constexpr size_t kDeepest = 32;
constexpr size_t kSpareRows = 16;

// fc for fc/mm-0, fc.weight, fc.weight.grad, fc.weight.opt.exp_avg and the output fc.
std::string_view ModuleOf(std::string_view name, Kind kind) {
  size_t end = name.rfind('/');
  if (end == std::string_view::npos && (IsHeld(kind) || kind == Kind::kGradient)) {
    const size_t own = kind == Kind::kGradient ? name.rfind(".grad") : name.rfind(".opt.");
    end = name.substr(0, own).rfind('.');
  }
  return end == 0 ? name : name.substr(0, end);
}

std::string_view FirstLevels(std::string_view name, size_t levels) {
  size_t end = 0;
  while (levels-- > 0 && end != std::string_view::npos) end = name.find_first_of(kSeparators, end + 1);
  return name.substr(0, end);
}

}  // namespace

bool IsUnder(std::string_view name, std::string_view scope) {
  return scope.empty() || name == scope ||
         (name.starts_with(scope) && kSeparators.find(name[scope.size()]) != std::string_view::npos);
}

Layers::Layers(std::span<const Named> sample, std::string_view scope, size_t most) : most_(most), depth_(kDeepest) {
  const bool one_module = KeysOf(sample).size() <= 1;
  by_tensor_ = true;
  by_tensor_ = one_module || (!scope.empty() && KeysOf(sample).size() <= most);
  std::vector<std::string_view> keys = KeysOf(sample);
  if (keys.size() > most) {
    for (depth_ = 1; KeysOf(sample).size() <= most;) ++depth_;
    keys = KeysOf(sample);
    if (--depth_ > 0 && KeysOf(sample).size() >= most / 8) {
      keys = KeysOf(sample);
    } else {
      ++depth_;
    }
  }
  const size_t band = std::max<size_t>((keys.size() + most - 1) / most, 1);
  for (size_t first = 0; first < keys.size(); first += band) {
    const size_t row = Add(keys[first]), count = std::min(band, keys.size() - first);
    for (size_t i = 1; i < count; ++i) row_of_key_.emplace(keys[first + i], row);
    if (count > 1) rows_[row] = {fmt::format("{} +{}", keys[first], count - 1), ""};
  }
}

size_t Layers::RowOf(const Named& tensor) {
  const std::string_view key = KeyOf(tensor);
  if (const auto found = row_of_key_.find(std::string(key)); found != row_of_key_.end()) return found->second;
  if (rows_.size() < most_ + kSpareRows) return Add(key);
  if (rows_.size() == most_ + kSpareRows) rows_.push_back({"(others)", ""});
  return rows_.size() - 1;
}

std::string_view Layers::KeyOf(const Named& tensor) const {
  return FirstLevels(by_tensor_ ? tensor.name : ModuleOf(tensor.name, tensor.kind), depth_);
}

std::vector<std::string_view> Layers::KeysOf(std::span<const Named> sample) const {
  std::unordered_set<std::string_view> seen;
  std::vector<std::string_view> keys;
  for (const Named& tensor : sample) {
    if (const std::string_view key = KeyOf(tensor); seen.insert(key).second) keys.push_back(key);
  }
  return keys;
}

size_t Layers::Add(std::string_view key) {
  rows_.push_back({std::string(key), by_tensor_ && depth_ == kDeepest ? "" : std::string(key)});
  return row_of_key_[std::string(key)] = rows_.size() - 1;
}

}  // namespace steptape
