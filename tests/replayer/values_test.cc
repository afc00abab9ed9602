// How values are stored: once, as differences, and in blocks that stand alone.
#include <filesystem>
#include <random>

#include "schema/limits.h"
#include "tests/support/workload.h"

namespace steptape::testing {
namespace {

class ValuesTest : public TraceTest {
 protected:
  // For each frame of the values file, 'd' if it is a difference and otherwise 'K'.
  std::string Frames() const {
    std::string frames;
    std::vector<Gap> gaps;
    const auto note = [&](const FrameHeader& header, uint64_t, const Bytes&) {
      frames += header.filter == Filter::kDifference ? 'd' : 'K';
      return Status();
    };
    Must(Must(FrameReader::Open(LocalFileSystem(), File("values"), FileKind::kValues))->Scan(note, gaps));
    return frames;
  }
  void RecordWeights(int steps, const RecorderOptions& options, const std::function<std::vector<float>(int)>& weights) {
    Recorder recorder = Record(options);
    for (int i = 0; i < steps; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Parameter("w", Floats(weights(i)));
    }
  }
  Workload run_ = {.size = 4096};
};

TEST_F(ValuesTest, EverySixteenthIsAKeyframeAndAnyOrderOfReadingWorks) {
  RecordWeights(34, {.keep = {"*"}}, [&](int step) { return run_.Weights(step); });
  EXPECT_EQ(Frames(), "KdddddddddddddddKdddddddddddddddKd");
  Trace trace = Open();
  std::vector<int64_t> steps = trace.steps();
  std::ranges::shuffle(steps, std::mt19937(1));
  for (const int64_t step : steps)
    EXPECT_THAT(ValuesOf(trace, "w", step), ::testing::ElementsAreArray(run_.Weights(step)));
}

TEST_F(ValuesTest, AFrozenTensorIsStoredOnce) {
  RecordWeights(50, {.keep = {"*"}, .shadow_bytes = 0}, [&](int) { return run_.Weights(0); });
  EXPECT_EQ(Frames(), "K");
}

TEST_F(ValuesTest, DifferencesAreChosenOnlyWhereTheyPay) {
  std::mt19937 random(1);
  RecordWeights(4, {.keep = {"*"}}, [&](int) {
    std::vector<float> unrelated(4096);
    for (float& value : unrelated) value = std::normal_distribution<float>()(random);
    return unrelated;
  });
  EXPECT_EQ(Frames(), "KKKK");
}

TEST_F(ValuesTest, ABlockIsReadWithoutTheOthers) {
  run_.size = kValueBlockBytes;
  RecordWeights(1, {.keep = {"*"}}, [&](int step) { return run_.Weights(step); });
  std::filesystem::resize_file(File("values"), std::filesystem::file_size(File("values")) - 100);
  const auto step = Must(Open().Load(0));
  const Tensor tensor = Must(FindTensor(*step, "w"));
  EXPECT_TRUE(tensor.ReadBlock(2).ok());
  EXPECT_EQ(tensor.ReadBlock(3).error().code, ErrorCode::kDamaged);
}

}  // namespace
}  // namespace steptape::testing
