#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <sys/mman.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "core/summary/fingerprint.h"
#include "tests/core/reference_summary.h"
#include "tests/support/property.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace steptape::testing {
namespace {

// Why `got` is not within the documented error of `want`, or "".
std::string Mismatch(const Summary& got, const Summary& want) {
  std::ostringstream out;
  out.precision(17);
  const auto check = [&](const char* name, auto a, auto b, double tolerance) {
    const bool both_nan = std::isnan(static_cast<double>(a)) && std::isnan(static_cast<double>(b));
    if (a != b && !both_nan && !(tolerance > 0 && std::abs(static_cast<double>(a - b)) <= tolerance)) {
      out << name << " is " << a << ", not " << b << ". ";
    }
  };
  check("count", got.count, want.count, 0);
  check("nan", got.nan, want.nan, 0);
  check("+inf", got.positive_inf, want.positive_inf, 0);
  check("-inf", got.negative_inf, want.negative_inf, 0);
  check("zero", got.zero, want.zero, 0);
  check("negative", got.negative, want.negative, 0);
  check("fingerprint", got.fingerprint, want.fingerprint, 0);
  check("min", got.min, want.min, 0);
  check("max", got.max, want.max, 0);
  check("mean", got.mean, want.mean, 1e-6 * want.abs_mean + DBL_TRUE_MIN);
  check("abs_mean", got.abs_mean, want.abs_mean, 1e-6 * want.abs_mean + DBL_TRUE_MIN);
  check("deviation", got.deviation, want.deviation, 1e-5 * want.deviation + DBL_TRUE_MIN);
  return out.str();
}

std::string Mismatch(const TensorView& view) { return Mismatch(Summarize(view), ReferenceSummary(view)); }

// Of what the kernels compute. Padding follows that.
bool SameBits(const Summary& a, const Summary& b) {
  constexpr size_t kComputed = offsetof(Summary, unknown);
  return std::ranges::equal(BytesOf(a).first(kComputed), BytesOf(b).first(kComputed));
}

DType AnyDType() { return static_cast<DType>(Between(1, static_cast<int>(kLastDType))); }

// Random bits, or for the larger float types often the distributions that are hard on float sums.
Bytes AnyElements(DType dtype, int64_t count) {
  std::mt19937_64 random(Between(0, 1 << 30));
  const DType type = NumberType(dtype);
  const size_t width = ElementSize(type);
  Bytes bytes(count * ElementSize(dtype));
  for (uint8_t& byte : bytes) byte = random();
  const int64_t style = Between(0, 11);
  if (type == DType::kFloat16 && style >= 7) {  // Finite numbers, and a mask.
    constexpr uint16_t kMask = 0xFC00;
    for (size_t high = 1; high < bytes.size(); high += 2) {
      bytes[high] &= 0xBF;
      if (high % 256 > high / 256 % 256) std::memcpy(&bytes[high - 1], &kMask, sizeof(kMask));
    }
  }
  if (style == 0 || (type != DType::kFloat32 && type != DType::kFloat64 && type != DType::kBFloat16)) return bytes;

  const double scale =
      Between(0, 1) == 0 ? 1 : std::pow(10.0, type == DType::kFloat64 ? Between(-320, 300) : Between(-44, 33));
  const double offset = *rc::gen::element(0.0, 0.0, 2.0, 2.5, -3.0, 1000.0, 1e6);
  const double mask = *rc::gen::element<double>(-INFINITY, -INFINITY, -FLT_MAX, -1e30, -1e9) / scale;
  std::normal_distribution<double> normal;
  for (size_t i = 0; i < bytes.size() / width; ++i) {
    double x = offset + normal(random);
    if (style == 2) x = std::max(x, 0.0);
    if (style == 3) x = i % 1024 == 0 ? 1e4 : 1e-4;
    if (style == 4) x = offset + 0.1;
    if (style == 5) x += i / 3000 % 2 == 0 ? 0 : 5000;
    if (style == 6 && random() % 3000 == 0) x = std::array<double, 3>{NAN, INFINITY, -INFINITY}[random() % 3];
    if (style == 7 && i % 128 > i / 128 % 128) x = mask;  // A causal mask.
    if (style == 8 && i / 9000 % 2 == 0) x = random() % 20000 == 0 ? NAN : mask;
    if (style == 9) x = random() % 3 == 0 ? mask : offset;
    if (style == 10 && random() % 2 == 0) x = i / 5000 % 2 == 0 ? mask : -INFINITY;
    x *= scale;
    const auto narrow = static_cast<float>(x);
    std::memcpy(&bytes[i * width], type == DType::kFloat64 ? BytesOf(x).data() : BytesOf(narrow).data() + 4 - width,
                width);
  }
  return bytes;
}

class OnEveryTarget : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};
INSTANTIATE_TEST_SUITE_P(Summary, OnEveryTarget, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return std::string(hwy::TargetName(target.param)); });

TEST_P(OnEveryTarget, MatchesTheReferenceAtAnySizeAndAlignment) {
  ForAll(600, [] {
    const DType dtype = Between(0, 2) == 0 ? DType::kFloat32 : AnyDType();
    const int64_t count = Between(0, *rc::gen::element(70, 5000, 5000, 80000));
    Bytes bytes = AnyElements(dtype, count);
    const int64_t misalignment = Between(0, 3);
    bytes.insert(bytes.begin(), misalignment, 0);
    RC_ASSERT(Mismatch({bytes.data() + misalignment, dtype, {count}}) == "");
  });
}

TEST_P(OnEveryTarget, DecodesEveryValueOfTheNarrowTypes) {
  for (const DType dtype :
       {DType::kBool, DType::kInt8, DType::kUInt8, DType::kInt16, DType::kUInt16, DType::kFloat16, DType::kBFloat16,
        DType::kFloat8E4M3Fn, DType::kFloat8E5M2, DType::kFloat8E4M3FnUz, DType::kFloat8E5M2FnUz, DType::kFloat8E8M0Fnu,
        DType::kFloat4E2M1Fn, DType::kFloat4E2M1FnX2}) {
    const size_t width = ElementSize(dtype);
    Bytes bytes;
    for (uint32_t bits = 0; bits < 1U << (8 * width); ++bits)
      bytes.insert(bytes.end(), BytesOf(bits).data(), BytesOf(bits).data() + width);
    const std::vector<long double> want = ReferenceNumbers(dtype, bytes);
    std::vector<double> got(want.size());
    ToDoubles(dtype, bytes.data(), got.size(), got.data());
    for (size_t i = 0; i < want.size(); ++i) {
      ASSERT_TRUE(got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]))) << Name(dtype) << " " << i;
    }
  }
}

TEST_P(OnEveryTarget, StridesChangeNothing) {
  ForAll(200, [] {
    const DType dtype = AnyDType();
    const int64_t rank = Between(0, 4), longest = rank <= 2 ? 300 : 12;
    std::vector<int64_t> shape(rank), strides(rank), axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    std::shuffle(axes.begin(), axes.end(), std::mt19937(Between(0, 99)));
    int64_t span = 1, start = 0;
    for (const int64_t axis : axes) {
      shape[axis] = Between(0, 20) == 0 ? 0 : Between(1, longest);
      strides[axis] = span * *rc::gen::element(1, 1, 1, 2, -1, 0);
      if (strides[axis] < 0 && shape[axis] > 0) start += (shape[axis] - 1) * span;
      span = std::max(span, std::abs(strides[axis]) * shape[axis]);
    }
    const Bytes storage = AnyElements(dtype, span);
    const TensorView view = {storage.data() + start * ElementSize(dtype), dtype, shape, strides};
    const Bytes packed = RowMajorBytes(view);
    Bytes copy(packed.size());
    RC_ASSERT(Mismatch(view) == "");
    RC_ASSERT(SameBits(Summarize(view, {.copy = copy.data()}), Summarize({packed.data(), dtype, shape})));
    RC_ASSERT(copy == packed);
  });
}

TEST_P(OnEveryTarget, FingerprintsOfShardsAddUpToTheWhole) {
  ForAll(100, [] {
    const DType dtype = AnyDType();
    const std::vector<int64_t> shape = {Between(1, 9), Between(1, 40), Between(1, 300)};
    const std::vector<int64_t> strides = {shape[1] * shape[2], shape[2], 1};
    const Bytes bytes = AnyElements(dtype, shape[0] * strides[0]);
    std::vector<int64_t> cuts = shape;
    for (int64_t& cut : cuts) cut = Between(0, 1) == 0 ? cut : Between(0, cut);
    uint64_t sum = 0;
    for (int corner = 0; corner < 8; ++corner) {
      std::vector<int64_t> offset(3), part = cuts;
      for (int axis = 0; axis < 3; ++axis) {
        if ((corner >> axis & 1) == 0) continue;
        offset[axis] = cuts[axis];
        part[axis] = shape[axis] - cuts[axis];
      }
      const Shard shard = {shape, offset};
      const int64_t start = std::inner_product(offset.begin(), offset.end(), strides.begin(), int64_t{0});
      sum +=
          Summarize({bytes.data() + start * ElementSize(dtype), dtype, part, strides}, {.shard = &shard}).fingerprint;
    }
    RC_ASSERT(sum == ReferenceFingerprint(dtype, bytes));
  });
}

TEST_P(OnEveryTarget, MeasuresChange) {
  ForAll(200, [] {
    const DType dtype = AnyDType();
    const int64_t count = Between(1, *rc::gen::element(40, 40000));
    const Bytes now = AnyElements(dtype, count);
    Bytes shadow = AnyElements(dtype, count);
    const std::vector<long double> x = ReferenceNumbers(dtype, now), p = ReferenceNumbers(dtype, shadow);
    long double sum = 0, largest = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      sum += std::abs(x[i] - p[i]);
      largest = std::max(largest, std::abs(x[i] - p[i]));
    }
    Change change;
    Summarize({now.data(), dtype, {count}}, {.copy = shadow.data(), .change = &change});
    RC_ASSERT(shadow == now);
    if (!std::isfinite(sum) || largest > DBL_MAX) return;
    RC_ASSERT(std::abs(change.abs_mean - sum / x.size()) <= 1e-6 * sum / x.size() + DBL_TRUE_MIN);
    RC_ASSERT(std::abs(change.abs_max - largest) <= 1e-6 * largest);
  });
}

TEST_P(OnEveryTarget, SurvivesTheExtremesOfFloat64) {
  const std::vector<double> extremes = {DBL_MAX, -DBL_MAX, DBL_MAX, -DBL_MAX, 0};
  const Summary summary = Summarize(ViewOf(extremes.data(), {5}));
  EXPECT_EQ(summary.mean, 0);
  EXPECT_DOUBLE_EQ(summary.abs_mean, DBL_MAX * 0.8);
  EXPECT_DOUBLE_EQ(summary.deviation, DBL_MAX);
}

TEST_P(OnEveryTarget, MergesFloat64OfAnyMagnitudes) {
  ForAll(200, [] {
    std::mt19937 random(Between(0, 1 << 30));
    std::vector<double> numbers;
    Summary merged;
    for (int64_t part = Between(2, 4); part > 0; --part) {
      const double scale = *rc::gen::element(0.0, 1e-310, 1e-200, 0x1p-402, 0x1p-399, 1.0, 0x1p398, 0x1p401, 1e300);
      std::vector<double> block(1024);
      for (double& number : block) number = scale * std::normal_distribution<double>(1)(random);
      merged = Merge(merged, Summarize(ViewOf(block.data(), {1024})));
      numbers.insert(numbers.end(), block.begin(), block.end());
    }
    const Summary want = ReferenceSummary(ViewOf(numbers.data(), {std::ssize(numbers)}));
    RC_ASSERT(Mismatch(ViewOf(numbers.data(), {std::ssize(numbers)})) == "");
    merged.fingerprint = want.fingerprint;  // The parts were not keyed as shards.
    RC_ASSERT(Mismatch(merged, want) == "");
  });
}

TEST(Summary, ThreadsChangeNothing) {
  const ParallelFor backwards_on_three_threads = [](size_t count, const std::function<void(size_t)>& task) {
    std::array<std::jthread, 3> threads;
    for (size_t lane = 0; lane < 3; ++lane) {
      threads[lane] = std::jthread([&, lane] {
        for (size_t i = lane; i < count; i += 3) task(count - 1 - i);
      });
    }
  };
  ForAll(20, [&] {
    const DType dtype = AnyDType();
    const std::vector<int64_t> shape = {Between(100'000, 500'000)};
    const Bytes bytes = AnyElements(dtype, shape[0]);
    const TensorView view = {bytes.data(), dtype, shape};
    RC_ASSERT(SameBits(Summarize(view), Summarize(view, {.parallel_for = &backwards_on_three_threads})));
  });
}

TEST(Summary, CountsBeyondTwoToThe32) {
  // Untouched pages all map to one page of zeros.
  constexpr int64_t kCount = (int64_t{1} << 32) + 5;
  auto* bytes = static_cast<int8_t*>(
      mmap(nullptr, kCount, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  ASSERT_NE(bytes, MAP_FAILED);
  bytes[kCount - 1] = -3;
  const Summary summary = Summarize(ViewOf(bytes, {kCount}));
  munmap(bytes, kCount);
  EXPECT_EQ(summary.zero, kCount - 1);
  EXPECT_EQ(summary.negative, 1);
  EXPECT_EQ(summary.min, -3);
  EXPECT_NEAR(summary.mean * kCount, -3, 1e-6);
  EXPECT_NEAR(summary.l2(), 3, 1e-5);
  EXPECT_EQ(summary.fingerprint, uint64_t{0xFD} * fingerprint::kWordKeys[4] * fingerprint::GroupKey(1 << 22));
}

TEST(Summary, FingerprintSeesBitFlipsSwapsAndPairedSignChanges) {
  std::mt19937 random(1);
  std::vector<double> numbers(1500);
  for (double& number : numbers) number = std::normal_distribution<double>()(random);
  const auto fingerprint = [](const std::vector<double>& of) {
    return Summarize(ViewOf(of.data(), {std::ssize(of)})).fingerprint;
  };
  const uint64_t original = fingerprint(numbers);
  for (int trial = 0; trial < 6000; ++trial) {
    std::vector<double> changed = numbers;
    const size_t i = random() % 750, j = 750 + random() % 750;
    if (trial % 3 == 0)
      changed[i] = std::bit_cast<double>(std::bit_cast<uint64_t>(changed[i]) ^ uint64_t{1} << random() % 64);
    if (trial % 3 == 1) std::swap(changed[i], changed[j]);
    if (trial % 3 == 2) std::tie(changed[i], changed[j]) = std::pair(-changed[i], -changed[j]);
    ASSERT_NE(fingerprint(changed), original) << trial;
    ASSERT_EQ(FingerprintOf(ViewOf(changed.data(), {std::ssize(changed)})), fingerprint(changed));
  }
}

#if defined(__x86_64__)
TEST(Summary, IgnoresAndKeepsTheCallersFlushToZero) {
  const std::vector<float> subnormals(100, FLT_TRUE_MIN);
  const uint32_t before = _mm_getcsr(), flushing = before | 0x8040;
  _mm_setcsr(flushing);
  const Summary summary = Summarize(ViewOf(subnormals.data(), {100}));
  const uint32_t after = _mm_getcsr();
  _mm_setcsr(before);
  EXPECT_EQ(summary.zero, 0);
  EXPECT_EQ(summary.mean, FLT_TRUE_MIN);
  EXPECT_EQ(after, flushing);
}
#endif

}  // namespace
}  // namespace steptape::testing
