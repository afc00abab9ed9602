#include <hwy/targets.h>

#include <cstring>
#include <random>

#include "schema/codec/codec.h"
#include "schema/codec/planes.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

// Runs `test` with each instruction set that this machine has.
void OnEveryTarget(const std::function<void()>& test) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

// Items whose top bytes are few and whose others are noise, like floats. With a base, they are close to it.
Bytes Numbers(std::mt19937& random, size_t size, size_t width, const Bytes* base = nullptr) {
  Bytes bytes(size);
  const uint32_t spread = 1 << random() % 9;
  for (size_t i = 0; i < size; ++i) {
    if (base != nullptr) {
      bytes[i] = (*base)[i] + (i % width == 0 ? random() % spread : 0);
    } else {
      bytes[i] = i % width == width - 1 ? 60 + random() % spread : random();
    }
  }
  return bytes;
}

TEST(Planes, AreTheSameOnEveryTargetAndJoinAgain) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 64; ++trial) {
    const size_t width = size_t{1} << trial % 4, count = planes::kGroup * (1 + random() % 70);
    Bytes items(count * width), base(items.size()), first;
    for (Bytes* bytes : {&items, &base}) std::ranges::generate(*bytes, std::ref(random));
    const planes::Coding coding = {width, trial / 4 % 2 == 0 ? base.data() : nullptr, static_cast<uint8_t>(random())};
    OnEveryTarget([&] {
      Bytes split(items.size()), joined(items.size());
      planes::Split(coding, items.data(), count, split.data());
      planes::Join(coding, split.data(), count, joined.data());
      if (first.empty()) first = split;
      ASSERT_EQ(split, first);
      ASSERT_EQ(joined, items);
    });
  }
}

TEST(Packer, UnpacksToTheSameBytesWhateverItChose) {
  std::mt19937 random(2);
  Packer packer;
  std::map<Filter, int> chosen;
  for (int trial = 0; trial < 600; ++trial) {
    const size_t width = size_t{1} << trial % 4, size = width * (random() % (trial % 10 == 0 ? 100'000 : 3000));
    const Bytes base = Numbers(random, size, width),
                payload = Numbers(random, size, width, trial % 3 == 0 ? &base : nullptr);
    Bytes stored(size);
    const Content content = {width, trial % 5 == 0 ? Content::kIntegers : Content::kFloats,
                             trial % 3 < 2 ? ByteSpan(base) : ByteSpan()};
    const auto [packing, stored_size] = packer.Pack(payload, content, stored.data());
    ++chosen[packing.filter];
    stored.resize(stored_size);
    ASSERT_LE(stored_size, size);
    ASSERT_EQ(Must(Unpack(packing, stored, size, base)), payload) << trial;
    if (stored.empty()) continue;
    stored[random() % stored.size()] ^= 1 << random() % 8;  // A sanitizer sees the rest.
    const Result<Bytes> mutant = Unpack(packing, stored, size, base);
    ASSERT_TRUE(mutant.ok() ? mutant->size() == size : mutant.error().code == ErrorCode::kDamaged);
  }
  for (const Filter filter : {Filter::kNone, Filter::kExponent, Filter::kDifference}) EXPECT_GT(chosen[filter], 10);
}

}  // namespace
}  // namespace steptape::testing
