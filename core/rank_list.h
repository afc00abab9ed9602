#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "steptape/result.h"

namespace steptape {

inline constexpr uint32_t kMaxRanks = 1 << 20;

// Ranks in some order, held as evenly spaced runs, so that a mesh of any size takes a few bytes.
class RankList {
 public:
  struct Run {
    uint32_t first = 0;
    uint32_t stride = 1;
    uint32_t count = 1;
    bool operator==(const Run&) const = default;
  };

  // "0-3", "2,0,1", or "1-61/4" for every fourth. No rank may come twice.
  static Result<RankList> Parse(std::string_view text);
  static RankList Of(std::span<const uint32_t> ranks);
  void Append(uint32_t rank);

  uint32_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  uint32_t operator[](uint32_t index) const;
  std::optional<uint32_t> IndexOf(uint32_t rank) const;
  std::vector<uint32_t> Expanded() const;
  // What Parse reads.
  std::string text() const;
  // "rank 2", "ranks 0-1, 3". Abridged when that gets long.
  std::string Describe() const;
  bool operator==(const RankList&) const = default;

 private:
  std::vector<Run> runs_;
  uint32_t size_ = 0;
};

}  // namespace steptape
