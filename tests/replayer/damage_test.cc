#include <cstddef>
#include <cstring>
#include <filesystem>
#include <random>

#include "replayer/integrity/copying.h"
#include "replayer/integrity/recover.h"
#include "schema/segment_writer.h"
#include "tests/support/unreliable_disk.h"
#include "tests/support/workload.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class DamageTest : public TraceTest {
 protected:
  static constexpr int kSteps = 4;

  void RecordSteps(int steps = kSteps, uint64_t segment_bytes = 1 << 20) {
    Recorder recorder = Record({.keep = {"*"}, .segment_bytes = segment_bytes});
    run_.RecordSteps(recorder, steps);
  }
  // As if its writer had been killed after the last frame.
  void ForgetTheEnd() const { std::filesystem::remove(path_ + "/" + LedgerName(0)); }
  void Flip(const std::string& file, uint64_t offset) const {
    std::string bytes = ReadFile(file);
    bytes.at(offset) ^= 0x10;
    WriteFile(file, bytes);
  }
  uint64_t BlockOffset(int64_t step) const {
    const auto loaded = Must(Open().Load(step));
    return Must(FindTensor(*loaded, "w")).kept_value()->blocks.at(0).offset;
  }

  // How many facts each step has left. Throws on wrong data.
  std::vector<int> Facts(const std::string& path, int steps, uint64_t trust_index_from = 0) const {
    std::vector<int> facts(steps);
    Result<Trace> trace = Trace::Open(path, {.trust_index_from = trust_index_from});
    for (int i = 0; trace.ok() && i < steps; ++i) facts[i] = run_.Check(*trace, i);
    return facts;
  }

  // The original data, or a gap that names the step. A recovered copy has the same, and owns up to the rest.
  void ExpectOriginalOrGap(int steps, bool recover) {
    const std::vector<int> facts = Facts(path_, steps);
    ASSERT_EQ(Facts(path_, steps, ~uint64_t{0}), facts);
    const std::vector<Gap> gaps = Must(Verify(path_)).gaps;
    for (int64_t step = 0; step < steps; ++step) {
      const auto names_it = [&](const Gap& gap) { return std::ranges::binary_search(gap.steps, step); };
      ASSERT_EQ(facts[step] < Workload::kFactsPerStep, std::ranges::any_of(gaps, names_it)) << "step " << step;
    }
    const bool whole = std::ranges::count(facts, Workload::kFactsPerStep) == steps;
    const bool nothing_left = std::ranges::count(facts, 0) == steps;
    const auto never_looks_clean = [&](const std::string& path) {
      const Result<CheckReport> report =
          Check(path, {.rules = {Must(ParseRule("max_gt(param=-1)"))}, .use_rollups = false});
      return !report.ok() || report->hit_count() == 3U * steps || report->incomplete;
    };
    ASSERT_TRUE(never_looks_clean(path_));
    if (!recover) return;
    const std::string copy = directory_ + "/copy";
    std::filesystem::remove_all(copy);
    UnreliableDisk without_syncs;
    const Result<Recovery> recovery = Recover(path_, copy, {.file_system = &without_syncs});
    ASSERT_EQ(recovery.ok(), !nothing_left) << MessageOf(recovery);
    if (nothing_left) return;
    ASSERT_EQ(Facts(copy, steps), facts);
    ASSERT_TRUE(whole || !recovery->gaps.empty());
    ASSERT_TRUE(never_looks_clean(copy));
  }

  // Calls `damage` with the contents of each file and each offset in it.
  void AtEveryByte(const std::function<std::string(const std::string&, size_t)>& damage) {
    RecordSteps(kSteps, 2500);
    ASSERT_TRUE(std::filesystem::exists(File("steps", 1)));
    const size_t recover_every = Trials(7, 1);
    size_t bytes = 0;
    for (const DirectoryEntry& file : Must(LocalFileSystem().List(path_))) {
      const std::string path = path_ + "/" + file.name, whole = ReadFile(path);
      for (size_t at = 0; at < whole.size(); ++at, ++bytes) {
        SCOPED_TRACE(file.name + " " + std::to_string(at));
        WriteFile(path, damage(whole, at));
        ASSERT_NO_FATAL_FAILURE(ExpectOriginalOrGap(kSteps, at % recover_every == 0));
      }
      WriteFile(path, whole);
    }
    std::printf("%zu bytes\n", bytes);
  }

  Workload run_;
};

TEST_F(DamageTest, CutAtEveryByte) {
  AtEveryByte([](const std::string& whole, size_t at) { return whole.substr(0, at); });
}

TEST_F(DamageTest, FlippedAtEveryByte) {
  AtEveryByte([](std::string bytes, size_t at) {
    bytes[at] = static_cast<char>(bytes[at] ^ 1 << at % 8);
    return bytes;
  });
}

TEST_F(DamageTest, PagesOfZerosOrGarbage) {
  constexpr int kMany = 40;
  RecordSteps(kMany, 12'000);
  const std::vector<DirectoryEntry> files = Must(LocalFileSystem().List(path_));
  for (int seed = 0; seed < Trials(100, 3000); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::string path = path_ + "/" + files[random() % files.size()].name, whole = ReadFile(path);
    std::string damaged = whole;
    const size_t start = random() % (whole.size() + 1), end = std::min<size_t>(start + random() % 4096, whole.size());
    for (size_t at = start; at < end; ++at) damaged[at] = static_cast<char>(seed % 2 == 0 ? 0 : random());
    WriteFile(path, damaged);
    ASSERT_NO_FATAL_FAILURE(ExpectOriginalOrGap(kMany, /*recover=*/true));
    WriteFile(path, whole);
  }
}

TEST_F(DamageTest, EveryPrefixOfADeadRunOpensWithItsWholeSteps) {
  RecordSteps();
  ForgetTheEnd();
  const std::string whole = ReadFile(File("steps"));
  size_t steps_before = 0;
  for (size_t size = 0; size <= whole.size(); ++size) {
    WriteFile(File("steps"), std::string_view(whole).substr(0, size));
    Result<Trace> trace = Trace::Open(path_);
    ASSERT_TRUE(trace.ok() || steps_before == 0) << size;
    if (!trace.ok()) continue;
    ASSERT_GE(trace->steps().size(), std::exchange(steps_before, trace->steps().size()));
    ASSERT_EQ(run_.CheckAll(*trace), steps_before * Workload::kFactsPerStep) << size;
    ASSERT_EQ(Gaps().size(), size == whole.size() ? 1 : 0) << size;  // A finished run must have its ledger.
    ASSERT_EQ(trace->attempts()[0].finished(), size == whole.size());
  }
  EXPECT_EQ(steps_before, kSteps);
}

TEST_F(DamageTest, KeyframesBoundTheReachOfDamage) {
  run_.size = 4096;
  RecordSteps(40);
  const uint64_t offset = BlockOffset(20);
  Flip(File("values"), offset + sizeof(FrameHeader));
  const Gap gap = Must(Verify(path_)).gaps.at(0);
  EXPECT_EQ(gap.offset, offset);
  EXPECT_EQ(FormatSteps(gap.steps), "20-31");
  EXPECT_THAT(gap.cause, HasSubstr("checksum"));
}

TEST_F(DamageTest, AnotherRunsValuesAreNotTakenForItsOwn) {
  const auto record = [](const std::string& path, float value) {
    Recorder recorder = Must(Recorder::Open(path, {.keep = {"*"}}));
    const auto step = recorder.BeginStep();
    recorder.Parameter("w", Floats{value});
  };
  record(path_, 1);
  record(directory_ + "/other", 2);
  WriteFile(File("values"), ReadFile(directory_ + "/other/rank0-attempt0-000000.values"));
  EXPECT_THAT(Gaps(), ElementsAre(HasSubstr("other data than was recorded")));
}

TEST_F(DamageTest, ALostFileIsNeitherCleanNorEvictedInTheCopy) {
  for (const bool whole_attempt : {false, true}) {
    for (const bool removed : {false, true}) {
      const std::string copy = directory_ + "/copy", file = File("steps", whole_attempt ? 0 : 1);
      for (const std::string& path : {path_, copy}) std::filesystem::remove_all(path);
      RecordSteps(10, whole_attempt ? 1 << 20 : 3000);
      std::ignore = Record({.start_step = 10}).BeginStep();
      WriteFile(file, std::string(500, 'x'));
      if (removed) std::filesystem::remove(file);
      ASSERT_FALSE(Must(Recover(path_, copy)).gaps.empty());
      EXPECT_THAT(Must(Trace::Open(copy)).evicted(), IsEmpty());
      EXPECT_TRUE(Must(Check(copy, {})).incomplete) << whole_attempt << removed;
    }
  }
}

TEST_F(DamageTest, RecoverTouchesNothingElseAndLeavesNoHalfCopy) {
  RecordSteps();
  EXPECT_THAT(MessageOf(Recover(path_, path_)), HasSubstr("is not empty"));
  UnreliableDisk disk;
  disk.free_bytes = 2000;
  EXPECT_THAT(MessageOf(Recover(path_, directory_ + "/copy", {.file_system = &disk})), HasSubstr("No space left"));
  EXPECT_TRUE(std::filesystem::is_empty(directory_ + "/copy"));
  EXPECT_THAT(Gaps(), IsEmpty());
}

TEST_F(DamageTest, RecoverKeepsTheRingsHistoryThePinsAndWhereARunWas) {
  run_ = {.size = 512, .bad_steps = {30}};
  Recorder recorder = Record(
      {.keep = {"*"}, .max_stall = kForever, .budget_bytes = 1 << 20, .trigger = {"nan"}, .log = [](std::string_view) {
       }});
  run_.RecordSteps(recorder, 2000);
  recorder.Flush();
  const auto step = recorder.BeginStep();
  recorder.BeginOp({.name = "stuck"});
  const std::string copy = directory_ + "/copy";
  EXPECT_TRUE(Must(Recover(path_, copy)).gaps.empty());
  const Trace original = Open(), recovered = Must(Trace::Open(copy));
  EXPECT_EQ(Facts(copy, 2000), Facts(path_, 2000));
  EXPECT_EQ(recovered.evicted(), original.evicted());
  EXPECT_EQ(recovered.pins().at(0).step, 30);
  EXPECT_EQ(recovered.attempts()[0].state, RunState::kDied);
  EXPECT_EQ(recovered.attempts()[0].threads.at(0).name, "stuck");
  EXPECT_EQ(Must(Check(copy, {.rules = {Must(ParseRule("inf"))}})).steps_checked, CheckRules({"inf"}).steps_checked);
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
  EXPECT_EQ(run_.Check(trace, 29), Workload::kFactsPerStep);
  const auto first = Must(trace.Load(trace.steps().front()));
  EXPECT_EQ(Must(FindTensor(*first, "act")).ReadValues().error().code, ErrorCode::kNotRecorded);
  EXPECT_THAT(trace.gaps().at(0).Describe(), HasSubstr("000000.steps: the file is missing"));
  EXPECT_THAT(Gaps(), ElementsAre(HasSubstr("000000.steps (steps 0-"), HasSubstr("000001.values (steps ")));
}

TEST_F(DamageTest, ACutIsDamageIfTheRunWentOnWithoutThoseSteps) {
  const auto cut_in_half = [](const std::string& file) {
    std::filesystem::resize_file(file, std::filesystem::file_size(file) / 2);
  };
  const auto resume_at = [&](int64_t first) { std::ignore = Record({.start_step = first}).BeginStep(); };
  RecordSteps(30, 12'000);
  ForgetTheEnd();
  int last = 0;
  while (std::filesystem::exists(File("steps", last + 1))) ++last;
  cut_in_half(File("steps", last));
  EXPECT_THAT(Open().gaps(), IsEmpty());
  EXPECT_EQ(CheckRules({}).ending.outcome, Outcome::kDied);
  resume_at(40);
  EXPECT_THAT(Open().gaps().at(0).cause, HasSubstr("and 40 are missing"));
  cut_in_half(File("steps", 0));
  EXPECT_EQ(Open().gaps().size(), 2);
  EXPECT_TRUE(CheckRules({}).incomplete);

  std::filesystem::remove(File("steps", 1));
  resume_at(0);  // It replaces all that was lost, but the job is judged whole.
  EXPECT_TRUE(CheckRules({}).incomplete);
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

TEST_F(DamageTest, APartWithAMalformedPlacementDoesNotPassForAWholeTensor) {
  CopyDirectory directory(LocalFileSystem(), path_);
  ASSERT_TRUE(directory.Prepare().ok());
  const auto writer = Must(SegmentWriter::Create(directory, SegmentInfo(), 0));
  Program program;
  program.nodes.emplace_back().name = "op";
  program.nodes.back().outputs = 1;
  TensorTable table;
  table.rows.push_back({.summary = SummarizeScalar(1), .dtype = DType::kFloat64, .change = {}});
  table.Place(table.rows.back(), "sbp=P ranks=both", {});
  Commit commit;
  commit.programs = {Must(writer->AddProgram(0, {}, [&] { return program; }))};
  commit.summaries = Must(writer->AddSummaries(0, table));
  ASSERT_TRUE(writer->WriteCommit(0, commit).ok());
  ASSERT_TRUE(writer->Finish(/*last=*/true).ok());

  const std::shared_ptr<const Step> step = Must(Open({.whole = true}).Load(0));
  EXPECT_EQ(Must(FindTensor(*step, "op")).summary(), nullptr);
  EXPECT_THAT(step->incomplete, HasSubstr("a placement that is malformed"));
  EXPECT_THAT(Gaps(), ElementsAre(HasSubstr("ledger"), HasSubstr("a placement that is malformed")));
}

}  // namespace
}  // namespace steptape::testing
