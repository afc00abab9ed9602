// The loop that nearly all numbers go through. Highway includes this once per target, hence the toggling guard.
#if defined(STEPTAPE_SUMMARY_FAST_PATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STEPTAPE_SUMMARY_FAST_PATH_INL_H
#undef STEPTAPE_SUMMARY_FAST_PATH_INL_H
#else
#define STEPTAPE_SUMMARY_FAST_PATH_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <limits>

#include "core/summary/decode-inl.h"
#include "core/summary/fingerprint.h"
#include "core/summary/tally.h"

HWY_BEFORE_NAMESPACE();
namespace steptape::kernels::HWY_NAMESPACE {

using fingerprint::GroupKey;
using fingerprint::kGroupWords;
using fingerprint::kNextWordKeys;
using fingerprint::kWordKeys;

template <typename D>
HWY_INLINE auto Total(D d, hn::Vec<D> lanes) {
  return hn::GetLane(hn::SumOfLanes(d, lanes));
}

// Adds 1 to each lane of `counts` where `mask` is set.
template <typename D, typename V>
HWY_INLINE V CountWhere(D d, hn::Mask<D> mask, V counts) {
  return hn::Sub(counts, hn::BitCast(hn::RebindToUnsigned<D>(), hn::VecFromMask(d, mask)));
}

#if HWY_TARGET != HWY_SCALAR
using Products = hn::Repartition<uint64_t, Words>;

HWY_INLINE hn::Vec<Products> KeyedWords(hn::Vec<Words> words, size_t index) {
  const Words w;
  const auto odd_words = hn::BitCast(w, hn::ShiftRight<32>(hn::BitCast(Products(), words)));
  return hn::Add(hn::MulEven(words, hn::LoadU(w, kWordKeys.data() + index)),
                 hn::MulEven(odd_words, hn::LoadU(w, kNextWordKeys.data() + index)));
}

// A float lane sums this many pairs before it is added to a double. A number thus passes through at most 16 float
// additions, which keeps the worst error of a mean under 1e-6.
inline constexpr size_t kPairsPerFlush = 16;
inline constexpr size_t kPrefetchBytes = 2048;

enum class Pass {
  kPlain,
  kShifted,  // `sum` and `squares` are of the numbers less a shift.
  kMasked,   // One value is counted and left out. Attention scores are full of -Inf, or of the lowest finite number.
};

// If the sums are not finite, only the fingerprint is right.
struct FloatSums {
  double min, max, sum, abs_sum, squares;
  uint64_t zero, negative, masked, fingerprint;
};

// With AVX-512 a mask is bits, which the scalar units can count while the vector units are busy.
class LaneCounter {
 public:
  HWY_INLINE LaneCounter() {}  // An implicit one would lack this target's instructions.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  HWY_INLINE void Add(hn::Mask<Floats> a, hn::Mask<Floats> b) {
    count_ += hn::CountTrue(Floats(), a) + hn::CountTrue(Floats(), b);
  }
  HWY_INLINE uint64_t Sum() const { return count_; }

 private:
  uint64_t count_ = 0;
#else
  HWY_INLINE void Add(hn::Mask<Floats> a, hn::Mask<Floats> b) {
    counts_ = CountWhere(Floats(), a, CountWhere(Floats(), b, counts_));
  }
  HWY_INLINE uint64_t Sum() const { return Total(Words(), counts_); }

 private:
  hn::Vec<Words> counts_ = hn::Zero(Words());
#endif
};

// Takes what is exact: extremes, counts, and the keyed sum of a group's words.
template <typename Format, bool kMasked>
class FloatScanner {
 public:
  HWY_INLINE FloatScanner() : low_(hn::Set(Floats(), std::numeric_limits<float>::infinity())), high_(hn::Neg(low_)) {}

  // Turns what is masked into zeros.
  HWY_INLINE void Add(const uint8_t* bytes, size_t index, hn::Vec<Floats> mask, Pair& pair) {
    using Stored = typename Format::Stored;
    const Floats f;
    const size_t lanes = hn::Lanes(f);
    high_ = hn::Max(high_, hn::Max(pair.a, pair.b));
    if constexpr (kMasked) {
      const auto inf = hn::Set(f, std::numeric_limits<float>::infinity());
      const auto a = hn::Eq(pair.a, mask), b = hn::Eq(pair.b, mask);
      masked_.Add(a, b);
      low_ = hn::Min(low_, hn::Min(hn::IfThenElse(a, inf, pair.a), hn::IfThenElse(b, inf, pair.b)));
      pair = {hn::IfThenZeroElse(a, pair.a), hn::IfThenZeroElse(b, pair.b)};
    } else {
      low_ = hn::Min(low_, hn::Min(pair.a, pair.b));
    }
    zeros_.Add(hn::Eq(pair.a, hn::Zero(f)), hn::Eq(pair.b, hn::Zero(f)));
    negatives_.Add(hn::Lt(pair.a, hn::Zero(f)), hn::Lt(pair.b, hn::Zero(f)));
    keyed_ = hn::Add(keyed_, KeyedWords(LoadWords<Stored>(bytes), index));
    keyed_ = hn::Add(keyed_, KeyedWords(LoadWords<Stored>(bytes + lanes * sizeof(Stored)), index + lanes));
  }

  HWY_INLINE uint64_t EndGroup(size_t /*size*/) {
    const uint64_t sum = Total(Products(), keyed_);
    keyed_ = hn::Zero(Products());
    return sum;
  }

  HWY_INLINE void Finish(size_t /*count*/, FloatSums& sums) const {
    sums.min = hn::GetLane(hn::MinOfLanes(Floats(), low_));
    sums.max = hn::GetLane(hn::MaxOfLanes(Floats(), high_));
    sums.masked = masked_.Sum();
    sums.zero = zeros_.Sum() - sums.masked;
    sums.negative = negatives_.Sum();
  }

 private:
  hn::Vec<Floats> low_, high_;
  LaneCounter zeros_, negatives_, masked_;
  hn::Vec<Products> keyed_ = hn::Zero(Products());
};

// The same for float16 and bfloat16, on their bits, which takes half the instructions. With the sign bit flipped they
// order as integers by sign and then magnitude, and fit the signed 16-bit multiplier.
template <typename Format>
class HalfScanner {
 public:
  HWY_INLINE HalfScanner() {}  // An implicit one would lack this target's instructions.

  // Takes numbers `first` to `end` of a group, which are at most kPairsPerFlush pairs.
  HWY_INLINE void Scan(const uint8_t* group, size_t first, size_t end) {
    constexpr int kBits = fingerprint::kKeyPieceBits;
    const Shorts s;
    Dot low, middle, high;
#pragma GCC unroll 2
    for (size_t i = first; i < end; i += hn::Lanes(s)) {
      const auto bits = hn::LoadU(s, reinterpret_cast<const int16_t*>(group) + i);
      const auto flipped = hn::Xor(bits, hn::Set(s, kSignBit));
      highest_positive_ = hn::Max(highest_positive_, bits);
      highest_flipped_ = hn::Max(highest_flipped_, flipped);
      lowest_flipped_ = hn::Min(lowest_flipped_, flipped);
      positives_ = hn::Sub(positives_, hn::VecFromMask(s, hn::Gt(bits, hn::Zero(s))));
      negatives_ = hn::Sub(negatives_, hn::VecFromMask(s, hn::Gt(flipped, hn::Zero(s))));
      low.Add(flipped, fingerprint::kKeyPieces[0].data() + i);
      middle.Add(flipped, fingerprint::kKeyPieces[1].data() + i);
      high.Add(flipped, fingerprint::kKeyPieces[2].data() + i);
    }
    keyed_ = hn::Add(hn::Add(keyed_, low.Widened()),
                     hn::Add(hn::ShiftLeft<kBits>(middle.Widened()), hn::ShiftLeft<2 * kBits>(high.Widened())));
  }

  HWY_INLINE uint64_t EndGroup(size_t size) {
    const uint64_t sum = Total(Products(), keyed_);
    keyed_ = hn::Zero(Products());
    return sum + 0x8000 * fingerprint::kKeySums[size];  // Each flipped word was 0x8000 less than the real one.
  }

  HWY_INLINE void Finish(size_t count, FloatSums& sums) const {
    const Shorts s;
    const auto top_positive = hn::GetLane(hn::MaxOfLanes(s, highest_positive_));
    const auto top_flipped = hn::GetLane(hn::MaxOfLanes(s, highest_flipped_));
    const auto nearest_zero = hn::GetLane(hn::MinOfLanes(s, lowest_flipped_));  // If all have one sign.
    sums.min = Decode((top_flipped >= 0 ? top_flipped : nearest_zero) ^ kSignBit);
    sums.max = Decode(top_positive >= 0 ? top_positive : nearest_zero ^ kSignBit);
    sums.negative = CountOf(negatives_);
    sums.zero = count - sums.negative - CountOf(positives_);
  }

 private:
  using Shorts = hn::Repartition<int16_t, Ints>;
  static constexpr int16_t kSignBit = std::numeric_limits<int16_t>::min();

  // Sums of words times 11-bit pieces of keys. A lane takes at most 32 products, each under 2^26.
  struct Dot {
    HWY_INLINE Dot() {}
    HWY_INLINE void Add(hn::Vec<Shorts> words, const int16_t* keys) {
      sum0 = hn::ReorderWidenMulAccumulate(Ints(), words, hn::LoadU(Shorts(), keys), sum0, sum1);
    }
    HWY_INLINE hn::Vec<Products> Widened() const {
      const hn::Half<Ints> half;
      const hn::RebindToSigned<Products> wide;
      const auto sum = hn::Add(sum0, sum1);
      return hn::BitCast(Products(), hn::Add(hn::PromoteTo(wide, hn::LowerHalf(half, sum)),
                                             hn::PromoteTo(wide, hn::UpperHalf(half, sum))));
    }
    hn::Vec<Ints> sum0 = hn::Zero(Ints()), sum1 = hn::Zero(Ints());
  };

  static HWY_INLINE double Decode(int bits) {
    uint16_t stored[kMaxLanes] = {static_cast<uint16_t>(bits)};
    return hn::GetLane(LoadFloats<Format>(reinterpret_cast<const uint8_t*>(stored)));
  }

  static HWY_INLINE uint64_t CountOf(hn::Vec<Shorts> counts) {
    const uint32_t two_counts = Total(Words(), hn::BitCast(Words(), counts));  // A block is too short to carry.
    return (two_counts & 0xFFFF) + (two_counts >> 16);
  }

  hn::Vec<Shorts> highest_positive_ = hn::Set(Shorts(), kSignBit), highest_flipped_ = highest_positive_;
  hn::Vec<Shorts> lowest_flipped_ = hn::Set(Shorts(), std::numeric_limits<int16_t>::max());
  hn::Vec<Shorts> positives_ = hn::Zero(Shorts()), negatives_ = positives_;
  hn::Vec<Products> keyed_ = hn::Zero(Products());
};

HWY_INLINE hn::Vec<Doubles> AddFloats(hn::Vec<Doubles> total, hn::Vec<Floats> floats) {
  const hn::Half<Floats> half;
  return hn::Add(total, hn::Add(hn::PromoteTo(Doubles(), hn::LowerHalf(half, floats)),
                                hn::PromoteTo(Doubles(), hn::UpperHalf(half, floats))));
}

// `count` is a whole number of pairs of vectors, and under 65536. `first` is a multiple of 1024. `operand` is
// the shift or the mask.
template <typename Format, Pass kPass>
#if defined(__GNUC__) && !defined(__clang__)
[[gnu::optimize("no-tree-reassoc")]]  // GCC would regroup the integer sums until they no longer fit the registers.
#endif
HWY_NOINLINE FloatSums
SumFloats(const uint8_t* bytes, size_t count, uint64_t first, float operand) {
  constexpr bool kMasked = kPass == Pass::kMasked;
  constexpr bool kHalf = !kMasked && (Format::kType == DType::kFloat16 || Format::kType == DType::kBFloat16);
  constexpr size_t kWidth = sizeof(typename Format::Stored);
  const Floats f;
  const size_t pair_size = 2 * hn::Lanes(f);
  const auto operands = hn::Set(f, operand);
  std::conditional_t<kHalf, HalfScanner<Format>, FloatScanner<Format, kMasked>> scanner;
  auto total = hn::Zero(Doubles()), abs_total = total, squares_total = total;
  FloatSums sums = {};

  for (size_t group = 0; group < count; group += kGroupWords, bytes += kGroupWords * kWidth) {
    const size_t group_size = std::min(kGroupWords, count - group);
    for (size_t i = 0; i < group_size;) {
      const size_t flush_at = std::min(group_size, i + kPairsPerFlush * pair_size);
      if constexpr (kHalf) scanner.Scan(bytes, i, flush_at);  // In the loop below, it would run out of registers.
      auto sum = hn::Zero(f), abs_sum = sum, squares_a = sum, squares_b = sum;
#pragma GCC unroll 2
      for (; i < flush_at; i += pair_size) {
        const uint8_t* at = bytes + i * kWidth;
        for (size_t line = 0; line < pair_size * kWidth; line += 64) hwy::Prefetch(at + kPrefetchBytes + line);
        Pair pair = LoadPair<Format>(at);
        if constexpr (!kHalf) scanner.Add(at, i, operands, pair);
        abs_sum = hn::Add(abs_sum, hn::Add(hn::Abs(pair.a), hn::Abs(pair.b)));
        if constexpr (kPass == Pass::kShifted) pair = {hn::Sub(pair.a, operands), hn::Sub(pair.b, operands)};
        sum = hn::Add(sum, hn::Add(pair.a, pair.b));
        squares_a = hn::MulAdd(pair.a, pair.a, squares_a);
        squares_b = hn::MulAdd(pair.b, pair.b, squares_b);
      }
      total = AddFloats(total, sum);
      abs_total = AddFloats(abs_total, abs_sum);
      squares_total = AddFloats(squares_total, hn::Add(squares_a, squares_b));
    }
    sums.fingerprint += scanner.EndGroup(group_size) * GroupKey((first + group) / kGroupWords);
  }
  scanner.Finish(count, sums);
  sums.sum = Total(Doubles(), total);
  sums.abs_sum = Total(Doubles(), abs_total);
  sums.squares = Total(Doubles(), squares_total);
  return sums;
}

// `count` is a whole number of pairs of vectors. The sum is not finite if float was not enough.
template <typename Format>
Distance MeasureFloats(const uint8_t* bytes, const uint8_t* previous, size_t count) {
  const Floats f;
  const size_t pair_bytes = 2 * hn::Lanes(f) * sizeof(typename Format::Stored);
  const size_t size = count * sizeof(typename Format::Stored);
  auto largest = hn::Zero(f);
  auto total = hn::Zero(Doubles());
  for (size_t at = 0; at < size;) {
    auto sum = hn::Zero(f);
    for (const size_t flush_at = std::min(size, at + kPairsPerFlush / 2 * pair_bytes); at < flush_at;
         at += pair_bytes) {
      for (size_t line = 0; line < pair_bytes; line += 64) hwy::Prefetch(previous + at + kPrefetchBytes + line);
      const Pair now = LoadPair<Format>(bytes + at), before = LoadPair<Format>(previous + at);
      const auto a = hn::Abs(hn::Sub(now.a, before.a)), b = hn::Abs(hn::Sub(now.b, before.b));
      sum = hn::Add(sum, hn::Add(a, b));
      largest = hn::Max(largest, hn::Max(a, b));
    }
    total = AddFloats(total, sum);
  }
  return {Total(Doubles(), total), hn::GetLane(hn::MaxOfLanes(f, largest))};
}
#endif  // HWY_TARGET != HWY_SCALAR

}  // namespace steptape::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
