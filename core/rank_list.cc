#include "core/rank_list.h"

#include <algorithm>
#include <limits>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"

namespace steptape {

Result<RankList> RankList::Parse(std::string_view text) {
  RankList list;
  for (const std::string_view term : Split(text, ",")) {
    const std::vector<std::string_view> strided = Split(term, "/"), ends = Split(strided[0], "-");
    const int64_t first = ParseInteger(Trim(ends[0])).value_or(-1), last = ParseInteger(Trim(ends.back())).value_or(-1);
    const int64_t stride = strided.size() == 1 ? 1 : ParseInteger(Trim(strided[1])).value_or(0);
    constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
    if (strided.size() > 2 || ends.size() > 2 || first < 0 || last < first || stride < 1 ||
        std::max(last, stride) >= kLargest) {
      return Invalid("'{}' is no list of ranks, like 0-3 or 0,2 or 0-60/4", text);
    }
    if ((last - first) / stride >= kMaxRanks - list.size()) return Invalid("there are over {} ranks", kMaxRanks);
    const auto count = static_cast<uint32_t>((last - first) / stride + 1);
    // After three, the term is one run, whatever came before it.
    for (uint32_t i = 0; i < std::min(count, 3U); ++i) list.Append(first + i * stride);
    list.runs_.back().count += count - std::min(count, 3U);
    list.size_ += count - std::min(count, 3U);
  }
  if (list.runs_.size() == 1) return list;
  std::vector<uint32_t> sorted = list.Expanded();
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
    return Invalid("rank {} comes twice in '{}'", *twice, text);
  return list;
}

RankList RankList::Of(std::span<const uint32_t> ranks) {
  RankList list;
  for (const uint32_t rank : ranks) list.Append(rank);
  return list;
}

void RankList::Append(uint32_t rank) {
  ++size_;
  Run* last = runs_.empty() ? nullptr : &runs_.back();
  if (last != nullptr && last->count == 1 && rank > last->first) last->stride = rank - last->first;
  if (last != nullptr && rank == last->first + uint64_t{last->stride} * last->count) {
    ++last->count;
  } else {
    runs_.push_back({rank});
  }
}

uint32_t RankList::operator[](uint32_t index) const {
  auto run = runs_.begin();
  while (index >= run->count) index -= run++->count;
  return run->first + index * run->stride;
}

std::optional<uint32_t> RankList::IndexOf(uint32_t rank) const {
  uint32_t before = 0;
  for (const auto& [first, stride, count] : runs_) {
    if (rank >= first && (rank - first) % stride == 0 && (rank - first) / stride < count)
      return before + (rank - first) / stride;
    before += count;
  }
  return std::nullopt;
}

std::vector<uint32_t> RankList::Expanded() const {
  std::vector<uint32_t> ranks;
  ranks.reserve(size_);
  for (const auto& [first, stride, count] : runs_) {
    for (uint32_t i = 0; i < count; ++i) ranks.push_back(first + i * stride);
  }
  return ranks;
}

std::string RankList::text() const {
  std::vector<std::string> terms;
  for (const auto& [first, stride, count] : runs_) {
    const uint32_t last = first + (count - 1) * stride;
    terms.push_back(count == 1    ? std::to_string(first)
                    : stride == 1 ? fmt::format("{}-{}", first, last)
                    : count == 2  ? fmt::format("{},{}", first, last)
                                  : fmt::format("{}-{}/{}", first, last, stride));
  }
  return Join(terms, ",");
}

std::string RankList::Describe() const {
  const std::vector<uint32_t> ranks = Expanded();
  std::vector<int64_t> sorted(ranks.begin(), ranks.end());
  std::ranges::sort(sorted);
  return (size_ == 1 ? "rank " : "ranks ") + FormatSteps(sorted);
}

}  // namespace steptape
