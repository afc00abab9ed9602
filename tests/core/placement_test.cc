#include "core/placement.h"

#include <fmt/format.h>

#include <cstring>

#include "replayer/trace/assembly.h"
#include "tests/support/property.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<int64_t> SizesOfParts(const std::string& text, int64_t whole) {
  const Placement placement = Must(Placement::Parse(text));
  std::vector<int64_t> sizes;
  int64_t end = 0;
  for (uint32_t index = 0; index < placement.ranks().size(); ++index) {
    const Box box = Must(placement.BoxAt(index, {&whole, 1}));
    EXPECT_EQ(box.offset[0], end) << text;
    end += sizes.emplace_back(box.shape[0]);
  }
  return sizes;
}

TEST(PlacementTest, CutsAsDTensorDoes) {
  EXPECT_THAT(SizesOfParts("sbp=S(0) ranks=0-3", 10), ElementsAre(3, 3, 3, 1));
  EXPECT_THAT(SizesOfParts("sbp=S(0) ranks=0-3", 5), ElementsAre(2, 2, 1, 0));
  EXPECT_THAT(SizesOfParts("sbp=S(0) ranks=0-3", 2), ElementsAre(1, 1, 0, 0));
  EXPECT_THAT(SizesOfParts("sbp=S(0),S(0) mesh=2x3 ranks=0-5", 7), ElementsAre(2, 2, 0, 1, 1, 1));
}

TEST(PlacementTest, CutsAsOneFlowDoes) {
  EXPECT_THAT(SizesOfParts("sbp=S(0) devices=0:0-3", 10), ElementsAre(3, 3, 2, 2));
  EXPECT_THAT(SizesOfParts("sbp=S(0) ranks=0-3 cut=balanced", 5), ElementsAre(2, 1, 1, 1));
  EXPECT_THAT(SizesOfParts("sbp=S(0),S(0) mesh=2x3 devices=0:0-5", 7), ElementsAre(2, 1, 1, 1, 1, 1));
  const int64_t two = 2;
  EXPECT_THAT(MessageOf(Must(Placement::Parse("sbp=S(0) devices=0:0-3")).BoxAt(0, {&two, 1})),
              HasSubstr("cannot make 4 parts of 2"));
}

TEST(PlacementTest, ReadsOneFlowsDeviceNames) {
  const Placement nodes = Must(Placement::Parse("sbp=B devices=1:2-3,0:0-1 per_node=4"));
  EXPECT_THAT(nodes.ranks().Expanded(), ElementsAre(0, 1, 6, 7));
  EXPECT_THAT(nodes.devices(), ElementsAre(0, 1, 2, 3));
  const Placement processes = Must(Placement::Parse("sbp=B devices=@3:0,@0:1,@3:0"));
  EXPECT_THAT(processes.ranks().Expanded(), ElementsAre(0, 3));
  EXPECT_THAT(processes.devices(), ElementsAre(1, 0));
  for (const Placement* placement : {&nodes, &processes})
    EXPECT_EQ(Must(Placement::Parse(placement->text())).text(), placement->text());
}

TEST(PlacementTest, SaysWhatIsWrong) {
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "needs sbp"},
           {"sbp=Q ranks=0", "'Q' is none of"},
           {"sbp=P(median) ranks=0", "'P(median)' is none of"},
           {"sbp=B ranks=0 colour=red", "KEY=VALUE"},
           {"sbp=B,B ranks=0-3", "mesh must have as many sizes"},
           {"sbp=B,B mesh=2x3 ranks=0-3", "does not have 4 ranks"},
           {"sbp=B devices=0:3-1", "no device name"},
           {"sbp=B devices=@0:0-1", "several devices"},
           {"sbp=B ranks=0,1,0", "twice"},
           {"sbp=B ranks=0-4000000000", "rank"},
           {"sbp=B ranks=0 cut=even", "chunks or balanced"},
       }) {
    EXPECT_THAT(MessageOf(Placement::Parse(text)), HasSubstr(cause)) << text;
  }
}

TEST(PlacementTest, AnyListOfRanksSurvivesAsText) {
  ForAll(300, [] {
    const auto ranks = *rc::gen::nonEmpty(rc::gen::unique<std::vector<uint32_t>>(rc::gen::inRange(0U, 1000U)));
    const RankList list = Must(RankList::Parse(RankList::Of(ranks).text()));
    RC_ASSERT(list.Expanded() == ranks);
    for (uint32_t index = 0; index < ranks.size(); ++index) RC_ASSERT(list.IndexOf(ranks[index]).value() == index);
  });
}

// Each element holds its own index. Along a partial axis the operands are 1, 2 and so on times that.
TEST(PlacementTest, PartsAssembleIntoTheWhole) {
  ForAll(300, [] {
    const std::vector<int64_t> shape = {Between(0, 7), Between(0, 7)};
    const std::vector<std::string> roles = {"S(0)", "S(1)", "B", "P"};
    const int64_t outer = Between(1, 3), inner = Between(1, 3);
    const std::string &first = roles[Between(0, 3)], &second = roles[Between(0, 3)];
    const Placement placement = Must(Placement::Parse(
        fmt::format("sbp={},{} mesh={}x{} ranks=0-{}", first, second, outer, inner, outer * inner - 1)));
    const auto read = [&](uint32_t index) -> Result<Bytes> {
      const Box box = Must(placement.BoxAt(index, shape));
      const int64_t factor = (first == "P" ? index / inner + 1 : 1) * (second == "P" ? index % inner + 1 : 1);
      std::vector<int64_t> part;
      for (int64_t row = box.offset[0]; row < box.offset[0] + box.shape[0]; ++row) {
        for (int64_t column = box.offset[1]; column < box.offset[1] + box.shape[1]; ++column)
          part.push_back((row * shape[1] + column) * factor);
      }
      const auto* bytes = reinterpret_cast<const uint8_t*>(part.data());
      return Bytes(bytes, bytes + part.size() * sizeof(int64_t));
    };
    const Bytes whole = Must(Assemble(placement, DType::kInt64, shape, read));
    RC_ASSERT(std::ssize(whole) == shape[0] * shape[1] * 8);
    const int64_t total = (first == "P" ? outer * (outer + 1) / 2 : 1) * (second == "P" ? inner * (inner + 1) / 2 : 1);
    for (int64_t i = 0; i < shape[0] * shape[1]; ++i) {
      int64_t value = 0;
      std::memcpy(&value, &whole[i * 8], 8);
      RC_ASSERT(value == i * total);
    }
  });
}

// Each element holds its own place in a buffer, which the ranks have in equal pieces.
TEST(PlacementTest, PiecesOfAFlatBufferAssembleIntoTheWhole) {
  ForAll(300, [] {
    const std::vector<int64_t> shape = {Between(1, 5), Between(1, 5)};
    const int64_t ranks = Between(2, 4), start = Between(0, 20), end = start + shape[0] * shape[1];
    const int64_t piece = (end + ranks - 1) / ranks + Between(0, 3);
    const Placement placement = Must(Placement::Parse(fmt::format("sbp=F({}:{}) ranks=0-{}", start, piece, ranks - 1)));
    const auto places = [&](int64_t first, int64_t last) {
      Bytes bytes;
      for (int64_t place = std::max(first, start); place < std::min(last, end); ++place)
        bytes.push_back(static_cast<uint8_t>(place));
      return bytes;
    };
    const auto read = [&](uint32_t index) -> Result<Bytes> { return places(index * piece, (index + 1) * piece); };
    RC_ASSERT(Must(Assemble(placement, DType::kUInt8, shape, read)) == places(start, end));
  });
}

}  // namespace
}  // namespace steptape::testing
