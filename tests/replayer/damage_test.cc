#include <cstddef>
#include <cstring>
#include <filesystem>

#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class DamageTest : public TraceTest {
 protected:
  static constexpr int kSteps = 3;

  void RecordSteps(int steps = kSteps, uint64_t segment_bytes = 1 << 20) {
    Recorder recorder = Record({.keep = {"*"}, .segment_bytes = segment_bytes});
    for (int i = 0; i < steps; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "op", .outputs = {Floats{static_cast<float>(i), 100}}, .stream = 0, .task = 0});
      recorder.Log("loss", i);
    }
  }

  // Fails on wrong data. Returns how many of the steps' three facts could be read, and whether damage was reported.
  std::pair<int, bool> ReadWhatIsLeft(uint64_t trust_index_from) const {
    Result<Trace> trace = Trace::Open(path_, {.trust_index_from = trust_index_from});
    if (!trace.ok()) return {0, true};
    int read = 0;
    bool reported = !trace->gaps().empty();
    for (const int64_t number : trace->steps()) {
      const auto step = trace->Load(number);
      reported |= !step.ok() || !(*step)->incomplete.empty();
      if (!step.ok()) continue;
      const Tensor op = Must(FindTensor(**step, "op"));
      if (op.summary() != nullptr) {
        EXPECT_EQ(op.summary()->min, number);
        ++read;
      }
      if (op.ReadValues().ok()) {
        EXPECT_THAT(ValuesOf(*trace, "op", number), ElementsAre(number, 100));
        ++read;
      } else {
        reported = true;
      }
      if (FindTensor(**step, "loss").ok()) {
        EXPECT_THAT(ValuesOf(*trace, "loss", number), ElementsAre(number));
        ++read;
      }
    }
    return {read, reported};
  }
};

TEST_F(DamageTest, EveryPrefixOpensWithItsWholeSteps) {
  RecordSteps();
  const std::string whole = ReadFile(File("steps"));
  int read_before = 0;
  for (size_t size = 0; size <= whole.size(); ++size) {
    WriteFile(File("steps"), std::string_view(whole).substr(0, size));
    const auto [read, reported] = ReadWhatIsLeft(0);
    ASSERT_TRUE(read >= read_before && read % 3 == 0) << size;
    ASSERT_FALSE(read > 0 && reported) << size;
    if (read > 0) {
      ASSERT_EQ(Open().attempts()[0].finished, size == whole.size());
    }
    read_before = read;
  }
  EXPECT_EQ(read_before, 3 * kSteps);
}

TEST_F(DamageTest, EveryFlippedByteIsHarmlessOrReported) {
  RecordSteps();
  for (const char* extension : {"steps", "values", "rollup4096"}) {
    const std::string whole = ReadFile(File(extension));
    for (size_t at = 0; at < whole.size(); ++at) {
      std::string damaged = whole;
      damaged[at] = static_cast<char>(damaged[at] ^ 0x10);
      WriteFile(File(extension), damaged);
      for (const uint64_t trust_index_from : {uint64_t{0}, ~uint64_t{0}}) {
        const auto [read, reported] = ReadWhatIsLeft(trust_index_from);
        ASSERT_TRUE(read == 3 * kSteps || reported) << extension << " " << at;
      }
      ASSERT_EQ(CheckRules({"max_gt(param=99)"}).hit_count() == kSteps || CheckRules({"nan"}).incomplete, true) << at;
    }
    WriteFile(File(extension), whole);
  }
}

TEST_F(DamageTest, ReadingGoesOnAfterAGap) {
  RecordSteps(30);
  std::string bytes = ReadFile(File("steps"));
  std::fill_n(bytes.begin() + std::ssize(bytes) / 2, 200, 'x');
  WriteFile(File("steps"), bytes);
  const Trace trace = Open();
  EXPECT_GE(trace.steps().size(), 29);
  EXPECT_EQ(trace.steps().back(), 29);
  ASSERT_FALSE(trace.gaps().empty());
  EXPECT_THAT(trace.gaps()[0].Describe(), HasSubstr(File("steps") + ", bytes "));
}

TEST_F(DamageTest, EachSegmentStandsAlone) {
  RecordSteps(30, 3000);
  std::filesystem::remove(File("steps", 0));
  std::filesystem::remove(File("values", 1));
  Trace trace = Open();
  EXPECT_THAT(ValuesOf(trace, "op", 29), ElementsAre(29, 100));
  const auto first = Must(trace.Load(trace.steps().front()));
  EXPECT_EQ(Must(FindTensor(*first, "op")).ReadValues().error().code, ErrorCode::kNotRecorded);
  EXPECT_THAT(trace.gaps().at(0).Describe(), HasSubstr("000000.steps: the file is missing"));
}

TEST_F(DamageTest, ACutIsDamageIfTheRunWentOnWithoutThoseSteps) {
  const auto cut_in_half = [](const std::string& file) {
    std::filesystem::resize_file(file, std::filesystem::file_size(file) / 2);
  };
  const auto resume_at = [&](int64_t first) { std::ignore = Record({.start_step = first}).BeginStep(); };
  RecordSteps(30, 6000);
  int last = 0;
  while (std::filesystem::exists(File("steps", last + 1))) ++last;
  cut_in_half(File("steps", last));
  EXPECT_FALSE(CheckRules({}).incomplete);
  resume_at(40);
  EXPECT_THAT(Open().gaps().at(0).cause, HasSubstr("and 40 are missing"));
  cut_in_half(File("steps", 0));
  EXPECT_EQ(Open().gaps().size(), 2);
  EXPECT_TRUE(CheckRules({}).incomplete);

  std::filesystem::remove(File("steps", 1));
  resume_at(0);  // It replaces all that was lost.
  EXPECT_FALSE(CheckRules({}).incomplete);
}

TEST_F(DamageTest, TheIndexIsWhatAScanFinds) {
  RecordSteps(10);
  const auto file = Must(FrameReader::Open(LocalFileSystem(), File("steps"), FileKind::kSteps));
  const Segment indexed = Must(ReadSegment(*file, {}, 0));
  EXPECT_EQ(indexed.index.commits.size(), 10);
  EXPECT_TRUE(indexed.index == Must(ReadSegment(*file, {}, ~uint64_t{0})).index);
}

TEST_F(DamageTest, ANewerFormatIsRefusedByName) {
  RecordSteps();
  const auto open_with = [&](uint16_t major, uint16_t minor, uint64_t features) {
    FileHeader header = MakeFileHeader(FileKind::kSteps);
    std::tie(header.major, header.minor, header.required_features) = std::tuple(major, minor, features);
    header.checksum = Checksum(BytesOf(header).first(offsetof(FileHeader, checksum)));
    std::string bytes = ReadFile(File("steps"));
    std::memcpy(bytes.data(), &header, sizeof(header));
    WriteFile(File("steps"), bytes);
    return MessageOf(Trace::Open(path_));
  };
  EXPECT_THAT(open_with(2, 0, 0), HasSubstr("format version 2.0, newer"));
  EXPECT_THAT(open_with(1, 0, 4), HasSubstr("needs features (0x4)"));
  EXPECT_EQ(open_with(1, 9, 0), "(no error)");
}

}  // namespace
}  // namespace steptape::testing
