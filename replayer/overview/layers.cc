#include "replayer/overview/layers.h"

#include <fmt/core.h>

#include <algorithm>

namespace steptape {
namespace {

constexpr std::string_view kSeparators = "./";
constexpr size_t kFewRows = 40;
constexpr size_t kSpareRows = 16;
constexpr std::string_view kBackward = " (backward)";

// fc for fc/mm-0, fc.weight and the output fc.
std::string_view ModuleOf(std::string_view name, Kind kind) {
  size_t end = name.rfind('/');
  if (end == std::string_view::npos && (IsHeld(kind) || kind == Kind::kGradient)) end = name.rfind('.');
  return end == 0 ? name : name.substr(0, end);
}

// MindSpore puts that before the name of a backward op's scope.
std::string_view WithoutGradients(std::string_view name) {
  constexpr std::string_view kPrefix = "Gradients/";
  return name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0);
}

std::string_view FirstLevels(std::string_view name, size_t levels) {
  size_t end = 0;
  while (levels-- > 0 && end != std::string_view::npos) end = name.find_first_of(kSeparators, end + 1);
  return name.substr(0, end);
}

}  // namespace

bool IsUnder(std::string_view name, std::string_view scope) {
  const auto has_prefix = [scope](std::string_view text) {
    return text == scope || (text.starts_with(scope) && kSeparators.find(text[scope.size()]) != std::string_view::npos);
  };
  return scope.empty() || has_prefix(name) || has_prefix(WithoutGradients(name));
}

Layers::Layers(std::span<const Named> sample, std::string_view scope, size_t most) : most_(most) {
  for (const Named& tensor : sample) {
    if (!tensor.owner.empty()) owners_.try_emplace(tensor.name, tensor.owner);
  }
  const bool one_module = CountKeys(sample).size() <= 2;
  by_tensor_ = true;
  by_tensor_ = one_module || (!scope.empty() && CountKeys(sample).size() <= kFewRows);
  const size_t all = CountKeys(sample).size();
  Counts keys;
  for (depth_ = 1; depth_ <= kDeepest; ++depth_) {
    Counts deeper = CountKeys(sample);
    const bool spread = std::ranges::all_of(keys, [&](const auto& key) { return 4 * key.second <= sample.size(); });
    if (!keys.empty() && spread && deeper.size() > std::min(kFewRows, most)) break;
    keys = std::move(deeper);
    if (keys.size() == all) depth_ = kDeepest;
  }
  --depth_;
  keys = CountKeys(sample);
  const size_t band = std::max<size_t>((keys.size() + most - 1) / most, 1);
  for (size_t first = 0; first < keys.size(); first += band) {
    const size_t row = Add(keys[first].first), count = std::min(band, keys.size() - first);
    for (size_t i = 1; i < count; ++i) row_of_key_.emplace(keys[first + i].first, row);
    if (count > 1) rows_[row] = {fmt::format("{} +{}", keys[first].first, count - 1), ""};
  }
}

size_t Layers::RowOf(const Named& tensor) {
  const std::string key = KeyOf(tensor);
  if (const auto found = row_of_key_.find(key); found != row_of_key_.end()) return found->second;
  if (rows_.size() < most_ + kSpareRows) return Add(key);
  if (rows_.size() == most_ + kSpareRows) rows_.push_back({"(others)", ""});
  return rows_.size() - 1;
}

// Gradients are of another size than what they flow back through, so fc/mm-0/backward/mm-1 is not in the row of fc.
std::string Layers::KeyOf(const Named& tensor) const {
  const std::string_view name = tensor.name;
  if (by_tensor_) return std::string(FirstLevels(name, depth_));
  if (const auto owned = owners_.find(name); owned != owners_.end())
    return std::string(FirstLevels(ModuleOf(owned->second, Kind::kParameter), depth_));
  const std::string_view forward = WithoutGradients(name.substr(0, name.find("/backward/")));
  std::string_view module = ModuleOf(forward, tensor.kind);
  if (WithoutGradients(name) != name) module = module.substr(0, module.find("/grad"));  // As in fc-Dense/gradMatMul.
  return std::string(FirstLevels(module, depth_)).append(forward != name ? kBackward : "");
}

Layers::Counts Layers::CountKeys(std::span<const Named> sample) const {
  StringMap<size_t> indexes;
  Counts keys;
  for (const Named& tensor : sample) {
    const auto [entry, added] = indexes.try_emplace(KeyOf(tensor), keys.size());
    if (added) keys.emplace_back(entry->first, 0);
    ++keys[entry->second].second;
  }
  return keys;
}

size_t Layers::Add(const std::string& key) {
  const std::string scope = key.substr(0, key.size() - (key.ends_with(kBackward) ? kBackward.size() : 0));
  rows_.push_back({key, by_tensor_ && depth_ == kDeepest ? "" : scope});
  return row_of_key_[key] = rows_.size() - 1;
}

}  // namespace steptape
