#include <cstring>
#include <random>

#include "schema/codec/shuffle.h"
#include "schema/frame.h"
#include "schema/payloads.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;

FrameHeader HeaderOf(const Bytes& frame) {
  FrameHeader header{};
  std::memcpy(&header, frame.data(), sizeof(header));
  return header;
}

TEST(Shuffle, GroupsBytesByPositionAndLeavesTheRest) {
  const Bytes in = {1, 2, 3, 4, 5, 6, 7};
  Bytes out(in.size());
  Shuffle(in, 2, out.data());
  EXPECT_THAT(out, ElementsAre(1, 3, 5, 2, 4, 6, 7));
}

TEST(Frame, CarriesAnyPayload) {
  std::mt19937 random(1);
  FrameEncoder encoder;
  for (int trial = 0; trial < 400; ++trial) {
    Bytes payload(random() % (trial % 2 == 0 ? 40 : 5000)), frame;
    const uint32_t alphabet = trial % 3 == 0 ? 256 : 2;
    for (uint8_t& byte : payload) byte = random() % alphabet;
    encoder.Append({FrameKind::kValueBlock, trial, payload, {size_t{1} << random() % 4}}, 64, frame);
    const FrameHeader header = HeaderOf(frame);
    ASSERT_TRUE(header.IsValidAt(64));
    ASSERT_EQ(frame.size(), header.frame_size());
    ASSERT_LE(header.stored_size, payload.size());
    const auto stored = frame.begin() + sizeof(FrameHeader);
    ASSERT_EQ(Must(DecodePayload(header, Bytes(stored, stored + header.stored_size))), payload);
  }
}

TEST(Frame, IsValidOnlyWhereItWasWritten) {
  Bytes frame;
  FrameEncoder().Append({FrameKind::kCommit, 0, {}}, 64, frame);
  EXPECT_TRUE(HeaderOf(frame).IsValidAt(64));
  EXPECT_FALSE(HeaderOf(frame).IsValidAt(72));
}

// What passes a checksum may still have been made up. Run this under a sanitizer to see all that it can show.
template <typename T>
void ExpectMutantsAreDecodedOrRefused(const T& value, Result<T> (*decode)(ByteSpan)) {
  const Bytes original = Encode(value);
  ASSERT_EQ(Encode(Must(decode(original))), original);
  int refused = 0;
  for (size_t at = 0; at < original.size(); ++at) {
    for (const uint8_t byte : {0x00, 0x01, 0x04, 0x7F, 0xFF}) {
      Bytes mutant = original;
      mutant[at] = byte;
      const Result<T> decoded = decode(mutant);
      ASSERT_TRUE(decoded.ok() || decoded.error().code == ErrorCode::kDamaged);
      refused += !decoded.ok();
    }
    refused += !decode(Bytes(original.begin(), original.begin() + static_cast<ptrdiff_t>(at))).ok();
  }
  EXPECT_GT(refused, original.size());
}

TEST(Payloads, ANewerWritersDTypeCostsOneRowAndItsKindsNothing) {
  const TensorRow known = {.summary = SummarizeScalar(1), .dtype = DType::kFloat64, .change = {}};
  TensorRow newer = known;
  newer.dtype = static_cast<DType>(99);
  const TensorTable table = Must(DecodeTensorTable(Encode(TensorTable{{newer, known}, {}, {}})));
  EXPECT_TRUE(table.rows[0].skipped());
  EXPECT_THAT(table.skip_reasons.at(0).second, ::testing::HasSubstr("newer Steptape"));
  EXPECT_EQ(table.rows[1].summary.max, 1);

  Node node;
  node.kind = static_cast<Kind>(99);
  EXPECT_EQ(Must(DecodeProgram(Encode(Program{"", {node}}))).nodes.at(0).kind, Kind::kOutput);
}

TEST(Payloads, ARollUpWithoutStepsIsMalformed) { EXPECT_FALSE(DecodeRollUp(Encode(RollUp())).ok()); }

TEST(Payloads, RoundTripAndRefuseNonsense) {
  Node node;
  node.name = "fc";
  node.outputs = 2;
  node.inputs = {{"w"}, {"x:1", 2}};
  const TensorRow row = {.summary = SummarizeScalar(-2), .rank = 1, .dtype = DType::kFloat64, .change = Change{1, 2}};
  ExpectMutantsAreDecodedOrRefused(SegmentInfo{{1, 2, 3}, "run", 4, 5, "writer", {{"a", "b"}}, {}}, DecodeSegmentInfo);
  ExpectMutantsAreDecodedOrRefused(Program{"graph", {node, node}}, DecodeProgram);
  ExpectMutantsAreDecodedOrRefused(TensorTable{{row, {}}, {1}, {{1, "sparse"}}}, DecodeTensorTable);
  ExpectMutantsAreDecodedOrRefused(Commit{{3, 4, 5, true, {{"k", "v"}}}, {8}, {1, 0}, 9, 10, {{1, {{32, {1, 2}}}}}},
                                   DecodeCommit);
  ExpectMutantsAreDecodedOrRefused(std::vector<Event>{{.name = "loss", .value = -0.0}}, DecodeEvents);
  ExpectMutantsAreDecodedOrRefused(RollUp{{1, 2}, 3, 4, 5, {{.name = "fc", .nan = 1}}}, DecodeRollUp);
  ExpectMutantsAreDecodedOrRefused(SegmentIndex{{{1, 2}}, {{3, 4}}, {}}, DecodeIndex);
  ExpectMutantsAreDecodedOrRefused(
      Ledger{{{1, 2, 3, true, 4, {{{FileKind::kValues, 0, 2}}}, {3}}}, {{1, 2, "nan", "fc", 1, 2, 3}}}, DecodeLedger);
}

}  // namespace
}  // namespace steptape::testing
