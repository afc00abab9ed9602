// Loads numbers of every dtype into vectors. Highway includes this once per target, hence the toggling guard.
#if defined(STEPTAPE_SUMMARY_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STEPTAPE_SUMMARY_DECODE_INL_H
#undef STEPTAPE_SUMMARY_DECODE_INL_H
#else
#define STEPTAPE_SUMMARY_DECODE_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>
#include <type_traits>

#include "steptape/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace steptape::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

inline constexpr size_t kMaxLanes = 16;
inline constexpr uint32_t kNanBits = 0x7FC00000;
using Floats = hn::CappedTag<float, kMaxLanes>;
using Words = hn::RebindToUnsigned<Floats>;
using Ints = hn::RebindToSigned<Floats>;
using Doubles = hn::CappedTag<double, kMaxLanes / 2>;

// A dtype whose every value is exact in float32. `Stored` is the unsigned integer of its width.
template <DType kDType, typename StoredAs>
struct Narrow {
  using Stored = StoredAs;
  static constexpr DType kType = kDType;
  static constexpr bool kNarrow = true;
};

// A dtype that needs double, and is the C++ type `Stored`.
template <typename StoredAs>
struct Wide {
  using Stored = StoredAs;
  static constexpr bool kNarrow = false;
};

// Calls `function` with the Narrow or Wide that describes a real dtype that is not packed.
template <typename Function>
HWY_INLINE auto WithFormat(DType dtype, const Function& function) {
  switch (dtype) {  // clang-format off
    case DType::kBool:         return function(Narrow<DType::kBool, uint8_t>());
    case DType::kInt8:         return function(Narrow<DType::kInt8, uint8_t>());
    case DType::kUInt8:        return function(Narrow<DType::kUInt8, uint8_t>());
    case DType::kFloat8E4M3Fn: return function(Narrow<DType::kFloat8E4M3Fn, uint8_t>());
    case DType::kFloat8E5M2:   return function(Narrow<DType::kFloat8E5M2, uint8_t>());
    case DType::kFloat8E4M3FnUz: return function(Narrow<DType::kFloat8E4M3FnUz, uint8_t>());
    case DType::kFloat8E5M2FnUz: return function(Narrow<DType::kFloat8E5M2FnUz, uint8_t>());
    case DType::kFloat8E8M0Fnu:  return function(Narrow<DType::kFloat8E8M0Fnu, uint8_t>());
    case DType::kFloat4E2M1Fn: return function(Narrow<DType::kFloat4E2M1Fn, uint8_t>());
    case DType::kInt16:        return function(Narrow<DType::kInt16, uint16_t>());
    case DType::kUInt16:       return function(Narrow<DType::kUInt16, uint16_t>());
    case DType::kFloat16:      return function(Narrow<DType::kFloat16, uint16_t>());
    case DType::kBFloat16:     return function(Narrow<DType::kBFloat16, uint16_t>());
    case DType::kFloat32:      return function(Narrow<DType::kFloat32, uint32_t>());
    case DType::kInt32:        return function(Wide<int32_t>());
    case DType::kUInt32:       return function(Wide<uint32_t>());
    case DType::kInt64:        return function(Wide<int64_t>());
    case DType::kUInt64:       return function(Wide<uint64_t>());
    default:                   return function(Wide<double>());
  }  // clang-format on
}

// A vector of `Stored`s, zero-extended.
template <typename Stored>
HWY_INLINE hn::Vec<Words> LoadWords(const uint8_t* bytes) {
  const auto stored = hn::LoadU(hn::Rebind<Stored, Words>(), reinterpret_cast<const Stored*>(bytes));
  if constexpr (sizeof(Stored) == 4) {
    return stored;
  } else {
    return hn::PromoteTo(Words(), stored);
  }
}

// Decodes a small float with integer arithmetic, which never stalls on subnormals. Magnitudes from `kFirstSpecial` up
// are NaN, or Inf where the mantissa is zero.
template <int kExponentBits, int kMantissaBits, int kFirstSpecial>
HWY_INLINE hn::Vec<Floats> DecodeSmallFloat(hn::Vec<Words> words) {
  constexpr int kBits = kExponentBits + kMantissaBits;
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr float kSmallest = 1.0F / (1 << (kBias - 1 + kMantissaBits));
  const Floats f;
  const Ints i;
  const auto magnitude = hn::And(hn::BitCast(i, words), hn::Set(i, (1 << kBits) - 1));
  const auto aligned = hn::ShiftLeft<23 - kMantissaBits>(magnitude);
  const auto normal = hn::Add(aligned, hn::Set(i, (127 - kBias) << 23));
  const auto subnormal = hn::BitCast(i, hn::Mul(hn::ConvertTo(f, magnitude), hn::Set(f, kSmallest)));
  const auto special = hn::Or(aligned, hn::Set(i, 0x7F800000));
  auto bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(i, 1 << kMantissaBits)), subnormal, normal);
  bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(i, kFirstSpecial)), bits, special);
  return hn::Or(hn::BitCast(f, bits), hn::BitCast(f, hn::ShiftLeft<31>(hn::ShiftRight<kBits>(words))));
}

// Its bias is one more than the usual, and the bits of -0 are NaN.
template <int kExponentBits, int kMantissaBits>
HWY_INLINE hn::Vec<Floats> DecodeFloat8FnUz(hn::Vec<Words> words) {
  const Floats f;
  const auto number = hn::Mul(DecodeSmallFloat<kExponentBits, kMantissaBits, 0x80>(words), hn::Set(f, 0.5F));
  const auto is_nan = hn::Eq(words, hn::Set(Words(), 0x80));
  return hn::BitCast(f, hn::IfThenElse(is_nan, hn::Set(Words(), kNanBits), hn::BitCast(Words(), number)));
}

// It is float32's exponent, but that its ends stand for 2^-127 and NaN.
HWY_INLINE hn::Vec<Floats> DecodeFloat8E8M0(hn::Vec<Words> words) {
  const Words w;
  const auto bits = hn::IfThenElse(hn::Eq(words, hn::Zero(w)), hn::Set(w, 0x00400000), hn::ShiftLeft<23>(words));
  return hn::BitCast(Floats(), hn::IfThenElse(hn::Eq(words, hn::Set(w, 0xFF)), hn::Set(w, kNanBits), bits));
}

template <typename Format>
HWY_INLINE hn::Vec<Floats> LoadFloats(const uint8_t* bytes) {
  constexpr DType kType = Format::kType;
  const Floats f;
  const auto words = LoadWords<typename Format::Stored>(bytes);
  const auto ints = hn::BitCast(Ints(), words);
  if constexpr (kType == DType::kFloat32) {
    return hn::BitCast(f, words);
  } else if constexpr (kType == DType::kBFloat16) {
    return hn::BitCast(f, hn::ShiftLeft<16>(words));
  } else if constexpr (kType == DType::kFloat16) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2  // Elsewhere Highway may emulate this, and then decodes Inf as finite.
    const hn::Rebind<hwy::float16_t, Floats> halves;
    return hn::PromoteTo(f, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(bytes)));
#else
    return DecodeSmallFloat<5, 10, 0x7C00>(words);
#endif
  } else if constexpr (kType == DType::kFloat8E4M3Fn) {
    return DecodeSmallFloat<4, 3, 0x7F>(words);
  } else if constexpr (kType == DType::kFloat8E5M2) {
    return DecodeSmallFloat<5, 2, 0x7C>(words);
  } else if constexpr (kType == DType::kFloat8E4M3FnUz) {
    return DecodeFloat8FnUz<4, 3>(words);
  } else if constexpr (kType == DType::kFloat8E5M2FnUz) {
    return DecodeFloat8FnUz<5, 2>(words);
  } else if constexpr (kType == DType::kFloat8E8M0Fnu) {
    return DecodeFloat8E8M0(words);
  } else if constexpr (kType == DType::kFloat4E2M1Fn) {
    return DecodeSmallFloat<2, 1, 0x8>(words);
  } else if constexpr (kType == DType::kBool) {
    return hn::ConvertTo(f, hn::Min(ints, hn::Set(Ints(), 1)));
  } else if constexpr (kType == DType::kInt8 || kType == DType::kInt16) {
    constexpr int kUnused = 32 - 8 * sizeof(typename Format::Stored);
    return hn::ConvertTo(f, hn::ShiftRight<kUnused>(hn::ShiftLeft<kUnused>(ints)));
  } else {
    return hn::ConvertTo(f, ints);
  }
}

struct Pair {
  hn::Vec<Floats> a, b;
};

// Two vectors' worth of numbers, in no particular order.
template <typename Format>
HWY_INLINE Pair LoadPair(const uint8_t* bytes) {
  if constexpr (Format::kType == DType::kBFloat16) {
    const auto both = LoadWords<uint32_t>(bytes);
    return {hn::BitCast(Floats(), hn::ShiftLeft<16>(both)),
            hn::BitCast(Floats(), hn::And(both, hn::Set(Words(), 0xFFFF0000)))};
  } else {
    return {LoadFloats<Format>(bytes),
            LoadFloats<Format>(bytes + hn::Lanes(Floats()) * sizeof(typename Format::Stored))};
  }
}

HWY_INLINE void StoreAsDoubles(hn::Vec<Floats> floats, double* out) {
  const Doubles d;
#if HWY_TARGET == HWY_SCALAR
  hn::StoreU(hn::PromoteTo(d, floats), d, out);
#else
  const hn::Half<Floats> half;
  hn::StoreU(hn::PromoteTo(d, hn::LowerHalf(half, floats)), d, out);
  hn::StoreU(hn::PromoteTo(d, hn::UpperHalf(half, floats)), d, out + hn::Lanes(d));
#endif
}

// Reads and writes exactly `count` numbers.
template <typename Format>
void WidenNumbers(const uint8_t* HWY_RESTRICT bytes, size_t count, double* HWY_RESTRICT out) {
  using Stored = typename Format::Stored;
  if constexpr (Format::kNarrow) {
    const size_t lanes = hn::Lanes(Floats());
    size_t i = 0;
    for (; i + lanes <= count; i += lanes) StoreAsDoubles(LoadFloats<Format>(bytes + i * sizeof(Stored)), out + i);
    if (i == count) return;
    uint8_t rest[kMaxLanes * sizeof(Stored)] = {};
    double widened[kMaxLanes];
    std::memcpy(rest, bytes + i * sizeof(Stored), (count - i) * sizeof(Stored));
    StoreAsDoubles(LoadFloats<Format>(rest), widened);
    std::memcpy(out + i, widened, (count - i) * sizeof(double));
  } else {
    for (size_t i = 0; i < count; ++i) {
      Stored number;
      std::memcpy(&number, bytes + i * sizeof(Stored), sizeof(Stored));
      out[i] = static_cast<double>(number);
    }
  }
}

}  // namespace steptape::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
