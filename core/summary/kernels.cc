// Numbers are tallied in blocks that fit the first-level cache. A block of a narrow dtype first tries the fast path:
// one fused loop in float lanes. That loop knows when float was not enough (NaN, Inf, extreme magnitudes,
// cancellation), and the block is then done again from the cache: with a better shift, without its mask, or on the
// careful path in double.
#include "core/summary/kernels.h"

#include <array>
#include <cmath>
#include <limits>

#include "core/numbers.h"
#include "core/summary/fingerprint.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/summary/kernels.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/summary/decode-inl.h"
#include "core/summary/fast_path-inl.h"

HWY_BEFORE_NAMESPACE();
namespace steptape::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kFastBlock = 4 * kGroupWords;
constexpr size_t kCarefulBlock = 1024;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <typename Word>
uint64_t FingerprintWords(const uint8_t* bytes, size_t count, uint64_t first) {
  uint64_t result = 0;
  while (count > 0) {
    const size_t index = first % kGroupWords;
    const size_t run = std::min<size_t>(count, kGroupWords - index);
    uint64_t sum = 0;
    size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
    auto sums = hn::Zero(Products());
    for (; i + hn::Lanes(Words()) <= run; i += hn::Lanes(Words())) {
      sums = hn::Add(sums, KeyedWords(LoadWords<Word>(bytes + i * sizeof(Word)), index + i));
    }
    sum = Total(Products(), sums);
#endif
    for (; i < run; ++i) {
      Word word;
      std::memcpy(&word, bytes + i * sizeof(Word), sizeof(Word));
      sum += uint64_t{word} * kWordKeys[index + i];
    }
    result += sum * GroupKey(first / kGroupWords);
    bytes += run * sizeof(Word);
    first += run;
    count -= run;
  }
  return result;
}

template <typename Format>
uint64_t FingerprintNumbers(const uint8_t* bytes, size_t count, uint64_t first) {
  if constexpr (Format::kNarrow) {
    return FingerprintWords<typename Format::Stored>(bytes, count, first);
  } else {
    constexpr size_t kWordsEach = sizeof(typename Format::Stored) / 4;
    return FingerprintWords<uint32_t>(bytes, count * kWordsEach, first * kWordsEach);
  }
}

// Two passes in double, with every lane masked. `values` has room to be padded to a whole vector.
Tally TallyDoubles(double* values, size_t count) {
  const Doubles d;
  const hn::RebindToUnsigned<Doubles> u;
  const size_t lanes = hn::Lanes(d);
  size_t padded = count;
  while (padded % lanes != 0) values[padded++] = std::numeric_limits<double>::quiet_NaN();

  const auto zero = hn::Zero(d);
  const auto inf = hn::Set(d, kInfinity);
  auto low = inf, high = hn::Neg(inf), sum = zero, abs_sum = zero;
  auto finites = hn::Zero(u), zeros = finites, negatives = finites;
  for (size_t i = 0; i < padded; i += lanes) {
    const auto x = hn::Load(d, values + i);
    const auto is_finite = hn::Lt(hn::Abs(x), inf);
    const auto kept = hn::IfThenElseZero(is_finite, x);
    low = hn::Min(low, hn::IfThenElse(is_finite, x, inf));
    high = hn::Max(high, hn::IfThenElse(is_finite, x, hn::Neg(inf)));
    sum = hn::Add(sum, kept);
    abs_sum = hn::Add(abs_sum, hn::Abs(kept));
    finites = CountWhere(d, is_finite, finites);
    zeros = CountWhere(d, hn::Eq(x, zero), zeros);
    negatives = CountWhere(d, hn::Lt(kept, zero), negatives);
  }
  Tally tally;
  tally.finite = Total(u, finites);
  tally.zero = Total(u, zeros);
  tally.negative = Total(u, negatives);
  tally.min = hn::GetLane(hn::MinOfLanes(d, low));
  tally.max = hn::GetLane(hn::MaxOfLanes(d, high));
  if (tally.finite < count) {
    for (size_t i = 0; i < padded; i += lanes) {
      tally.positive_inf += hn::CountTrue(d, hn::Eq(hn::Load(d, values + i), inf));
      tally.negative_inf += hn::CountTrue(d, hn::Eq(hn::Load(d, values + i), hn::Neg(inf)));
    }
    tally.nan = count - tally.finite - tally.positive_inf - tally.negative_inf;
    if (tally.finite == 0) return tally;
  }

  if (const double scale = tally.scale(); scale != 1) {
    for (size_t i = 0; i < count; ++i) values[i] *= scale;
    const Tally scaled = TallyDoubles(values, count);
    tally.mean = scaled.mean;
    tally.abs_sum = scaled.abs_sum;
    tally.squared_deviations = scaled.squared_deviations;
    return tally;
  }

  const auto n = static_cast<double>(tally.finite);
  const double rough_mean = std::clamp(Total(d, sum) / n, tally.min, tally.max);
  auto residue = zero, squares = zero;
  for (size_t i = 0; i < padded; i += lanes) {
    const auto x = hn::Load(d, values + i);
    const auto deviation = hn::IfThenElseZero(hn::Lt(hn::Abs(x), inf), hn::Sub(x, hn::Set(d, rough_mean)));
    residue = hn::Add(residue, deviation);
    squares = hn::MulAdd(deviation, deviation, squares);
  }
  const double correction = Total(d, residue) / n;
  tally.mean = rough_mean + correction;
  tally.abs_sum = Total(d, abs_sum);
  tally.squared_deviations = std::max(0.0, Total(d, squares) - correction * correction * n);
  return tally;
}

template <typename Format>
HWY_NOINLINE Tally TallyCarefully(const uint8_t* bytes, size_t count, uint64_t first) {
  Tally total;
  HWY_ALIGN double values[kCarefulBlock];
  for (size_t done = 0; done < count; done += kCarefulBlock) {
    const size_t size = std::min(kCarefulBlock, count - done);
    const uint8_t* block = bytes + done * sizeof(typename Format::Stored);
    WidenNumbers<Format>(block, size, values);
    total.Merge(TallyDoubles(values, size));
    total.fingerprint += FingerprintNumbers<Format>(block, size, first + done);
  }
  return total;
}

#if HWY_TARGET != HWY_SCALAR
// What one block suggests for the next.
struct Guess {
  float shift = 0;  // 0 for numbers spread around zero, and their mean where they cluster away from it.
  float mask = 0;   // Or 0 for none.
};

template <typename Format>
constexpr bool kMayBeMasked =
    Format::kType == DType::kFloat32 || Format::kType == DType::kFloat16 || Format::kType == DType::kBFloat16;

template <typename Format>
FloatSums SumAsGuessed(const uint8_t* bytes, size_t count, uint64_t first, Guess guess) {
  if constexpr (kMayBeMasked<Format>) {
    if (guess.mask != 0) return SumFloats<Format, Pass::kMasked>(bytes, count, first, guess.mask);
  }
  return guess.shift == 0 ? SumFloats<Format, Pass::kPlain>(bytes, count, first, 0)
                          : SumFloats<Format, Pass::kShifted>(bytes, count, first, guess.shift);
}

// Adds `count` times the mask.
HWY_NOINLINE void AddMask(double mask, uint64_t count, Tally& tally) {
  if (mask == -kInfinity) {
    tally.negative_inf += count;
  } else {
    const double abs_sum = -mask * static_cast<double>(count);
    tally.Merge({.finite = count, .negative = count, .min = mask, .max = mask, .mean = mask, .abs_sum = abs_sum});
  }
}

// It takes the careful path if float lanes cannot meet the error bounds on this block.
template <typename Format>
Tally TallyBlock(const uint8_t* bytes, size_t count, uint64_t first, Guess& guess) {
  constexpr double kMostCancellation = 7;  // Squares over squared deviations; bounds the deviation's error by 9e-6.
  constexpr double kSmallestVariance = 0x1p-110;  // Below it, float squares underflow.
  constexpr double kHighestMask = -0x1p60;        // Above it, they do not overflow.
  for (int attempt = 0; attempt < 2; ++attempt) {
    const Guess used = guess;
    const FloatSums sums = SumAsGuessed<Format>(bytes, count, first, used);
    if (!std::isfinite(sums.abs_sum + sums.squares)) {
      const bool has_mask = kMayBeMasked<Format> && sums.min < kHighestMask;
      guess = {.mask = has_mask ? static_cast<float>(sums.min) : used.mask};
      if (!has_mask) break;
      continue;
    }
    if (sums.masked == count) {
      Tally tally = {.fingerprint = sums.fingerprint};
      AddMask(used.mask, count, tally);
      return tally;
    }
    const auto n = static_cast<double>(count - sums.masked);
    const bool constant = sums.min == sums.max;
    const double mean = constant ? sums.min : used.shift + sums.sum / n;
    const double squared_deviations = constant ? 0 : sums.squares - sums.sum * sums.sum / n;
    guess = {.mask = sums.masked > 0 ? used.mask : 0};
    if (guess.mask == 0 && mean * mean * n > 4 * squared_deviations) guess.shift = static_cast<float>(mean);
    if (!constant) {
      if (sums.squares < kSmallestVariance * n) break;
      const bool shift_outweighs_numbers = used.shift != 0 && sums.squares * n > 0.8 * sums.abs_sum * sums.abs_sum;
      if (sums.squares > kMostCancellation * squared_deviations || shift_outweighs_numbers) {
        if (guess.mask != 0) break;  // That pass has no shift.
        continue;
      }
    }
    Tally tally = {.finite = count - sums.masked,
                   .zero = sums.zero,
                   .negative = sums.negative,
                   .fingerprint = sums.fingerprint,
                   .min = sums.min,
                   .max = sums.max,
                   .mean = mean,
                   .abs_sum = constant ? std::abs(mean) * n : sums.abs_sum,
                   .squared_deviations = squared_deviations};
    if (sums.masked > 0) AddMask(used.mask, sums.masked, tally);
    return tally;
  }
  return TallyCarefully<Format>(bytes, count, first);
}

template <typename Format>
Tally TallyInBlocks(const uint8_t* bytes, size_t count, uint64_t first) {
  constexpr size_t kWidth = sizeof(typename Format::Stored);
  const size_t whole_pairs = count - count % (2 * hn::Lanes(Floats()));
  Tally total;
  Guess guess;
  for (size_t done = 0; done < whole_pairs; done += kFastBlock) {
    const size_t size = std::min(kFastBlock, whole_pairs - done);
    total.Merge(TallyBlock<Format>(bytes + done * kWidth, size, first + done, guess));
  }
  if (whole_pairs < count)
    total.Merge(TallyCarefully<Format>(bytes + whole_pairs * kWidth, count - whole_pairs, first + whole_pairs));
  return total;
}
#endif

template <typename Format>
Tally TallyAs(const uint8_t* bytes, size_t count, uint64_t first) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (Format::kNarrow) {
    const bool one_block = count > 0 && count <= kFastBlock && count % (2 * hn::Lanes(Floats())) == 0;
    Guess guess;
    return one_block ? TallyBlock<Format>(bytes, count, first, guess) : TallyInBlocks<Format>(bytes, count, first);
  }
#endif
  return TallyCarefully<Format>(bytes, count, first);
}

template <typename Format>
Distance MeasureCarefully(const uint8_t* bytes, const uint8_t* previous, size_t count) {
  constexpr size_t kWidth = sizeof(typename Format::Stored);
  constexpr size_t kBlock = 256;
  const Doubles d;
  const size_t lanes = hn::Lanes(d);
  HWY_ALIGN double now[kBlock], before[kBlock];
  Distance distance;
  auto largest0 = hn::Zero(d), largest1 = largest0;
  for (size_t done = 0; done < count; done += kBlock) {
    size_t size = std::min(kBlock, count - done);
    WidenNumbers<Format>(bytes + done * kWidth, size, now);
    WidenNumbers<Format>(previous + done * kWidth, size, before);
    for (; size % (2 * lanes) != 0; ++size) now[size] = before[size] = 0;
    auto sum0 = hn::Zero(d), sum1 = sum0;
    for (size_t i = 0; i < size; i += 2 * lanes) {
      const auto moved0 = hn::Abs(hn::Sub(hn::Load(d, now + i), hn::Load(d, before + i)));
      const auto moved1 = hn::Abs(hn::Sub(hn::Load(d, now + i + lanes), hn::Load(d, before + i + lanes)));
      sum0 = hn::Add(sum0, moved0);
      sum1 = hn::Add(sum1, moved1);
      largest0 = hn::Max(largest0, moved0);
      largest1 = hn::Max(largest1, moved1);
    }
    long double sum = Total(d, hn::Add(sum0, sum1));
    if (std::is_same_v<typename Format::Stored, double> && std::isinf(sum)) {  // Only the sum may have overflowed.
      sum = 0;
      for (size_t i = 0; i < size; ++i) sum += std::abs(static_cast<long double>(now[i]) - before[i]);
    }
    distance.sum += sum;
  }
  distance.max = hn::GetLane(hn::MaxOfLanes(d, hn::Max(largest0, largest1)));
  return distance;
}

template <typename Format>
Distance MeasureAs(const uint8_t* bytes, const uint8_t* previous, size_t count) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (Format::kNarrow) {
    const size_t whole_pairs = count - count % (2 * hn::Lanes(Floats()));
    const size_t offset = whole_pairs * sizeof(typename Format::Stored);
    if (Distance distance = MeasureFloats<Format>(bytes, previous, whole_pairs); std::isfinite(distance.sum)) {
      distance.Merge(MeasureCarefully<Format>(bytes + offset, previous + offset, count - whole_pairs));
      return distance;
    }
  }
#endif
  return MeasureCarefully<Format>(bytes, previous, count);
}

}  // namespace

Tally TallyNumbers(DType dtype, const uint8_t* numbers, size_t count, uint64_t first) {
  return WithFormat(dtype, [&](auto format) HWY_ATTR { return TallyAs<decltype(format)>(numbers, count, first); });
}

uint64_t Fingerprint(DType dtype, const uint8_t* numbers, size_t count, uint64_t first) {
  return WithFormat(dtype,
                    [&](auto format) HWY_ATTR { return FingerprintNumbers<decltype(format)>(numbers, count, first); });
}

Distance Measure(DType dtype, const uint8_t* numbers, const uint8_t* previous, size_t count) {
  return WithFormat(dtype, [&](auto format) HWY_ATTR { return MeasureAs<decltype(format)>(numbers, previous, count); });
}

void Widen(DType dtype, const uint8_t* numbers, size_t count, double* out) {
  WithFormat(dtype, [&](auto format) HWY_ATTR { WidenNumbers<decltype(format)>(numbers, count, out); });
}

}  // namespace steptape::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace steptape::kernels {

HWY_EXPORT(TallyNumbers);
HWY_EXPORT(Fingerprint);
HWY_EXPORT(Measure);
HWY_EXPORT(Widen);

namespace {

// Packed numbers go through the kernels of float4_e2m1fn, this many at a time.
constexpr size_t kUnpackedNumbers = 4096;

std::array<uint8_t, kUnpackedNumbers> UnpackedFrom(const uint8_t* packed, size_t done, size_t count) {
  std::array<uint8_t, kUnpackedNumbers> numbers;
  UnpackFloat4(packed + done / 2, std::min(kUnpackedNumbers, count - done), numbers.data());
  return numbers;
}

}  // namespace

Tally TallyNumbers(DType dtype, const uint8_t* numbers, size_t count, uint64_t first) {
  if (!IsPacked(dtype)) return HWY_DYNAMIC_DISPATCH(TallyNumbers)(dtype, numbers, count, first);
  Tally total;
  for (size_t done = 0; done < count; done += kUnpackedNumbers) {
    total.Merge(TallyNumbers(DType::kFloat4E2M1Fn, UnpackedFrom(numbers, done, count).data(),
                             std::min(kUnpackedNumbers, count - done), 0));
  }
  total.fingerprint = Fingerprint(dtype, numbers, count, first);
  return total;
}

uint64_t Fingerprint(DType dtype, const uint8_t* numbers, size_t count, uint64_t first) {
  if (IsPacked(dtype)) return Fingerprint(DType::kUInt8, numbers, count / 2, first / 2);
  return HWY_DYNAMIC_DISPATCH(Fingerprint)(dtype, numbers, count, first);
}

Distance Measure(DType dtype, const uint8_t* numbers, const uint8_t* previous, size_t count) {
  if (!IsPacked(dtype)) return HWY_DYNAMIC_DISPATCH(Measure)(dtype, numbers, previous, count);
  Distance total;
  for (size_t done = 0; done < count; done += kUnpackedNumbers) {
    total.Merge(Measure(DType::kFloat4E2M1Fn, UnpackedFrom(numbers, done, count).data(),
                        UnpackedFrom(previous, done, count).data(), std::min(kUnpackedNumbers, count - done)));
  }
  return total;
}

void Widen(DType dtype, const uint8_t* numbers, size_t count, double* out) {
  if (!IsPacked(dtype)) return HWY_DYNAMIC_DISPATCH(Widen)(dtype, numbers, count, out);
  for (size_t done = 0; done < count; done += kUnpackedNumbers) {
    Widen(DType::kFloat4E2M1Fn, UnpackedFrom(numbers, done, count).data(), std::min(kUnpackedNumbers, count - done),
          out + done);
  }
}

}  // namespace steptape::kernels
#endif
