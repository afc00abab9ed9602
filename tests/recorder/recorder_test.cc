#include <barrier>
#include <cstddef>
#include <filesystem>
#include <numeric>
#include <random>
#include <thread>

#include "steptape/recorder_c.h"
#include "tests/support/scratch.h"

extern "C" int record_from_c(const char* path);

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;
using ::testing::Pair;
using RecorderTest = TraceTest;

std::vector<std::string> KeptIn(Trace& trace, int64_t number) {
  const auto step = Must(trace.Load(number));
  std::vector<std::string> names;
  for (const Entry& entry : step->layout->entries()) {
    if (Tensor(*step, entry, 0).has_values()) names.push_back(entry.node->name);
  }
  return names;
}

size_t ProgramsIn(const std::string& steps_file) {
  const auto file = Must(FrameReader::Open(LocalFileSystem(), steps_file, FileKind::kSteps));
  return Must(ReadSegment(*file, {}, 0)).index.programs.size();
}

TEST_F(RecorderTest, KeepsOrderEdgesCallsAndPlaces) {
  {
    Recorder recorder = Record({.keep = {"*"}});
    const auto step = recorder.BeginStep({.tags = {{"request", "7"}}});
    recorder.Parameter("w", Floats{0});
    recorder.Input("x", Floats{1});
    recorder.Op({.name = "f", .inputs = {"x", "w"}, .outputs = {Floats{2}, Floats{3}}, .origin = {.source = "m.cc:1"}});
    recorder.Op({.name = "f", .inputs = {"f:1"}, .outputs = {Floats{4}, Floats{5}}, .origin = {.source = "m.cc:2"}});
    recorder.Op({.name = "df",
                 .inputs = {"f", {"f", 0}},
                 .outputs = {Floats{6}},
                 .phase = Phase::kBackward,
                 .forward = {"f", 0}});
    recorder.Gradient("w", Floats{7});
    recorder.Gradient("w", Floats{8});
    recorder.Parameter("w", Floats{9});
    recorder.Log("loss", 0.25);
  }
  Trace trace = Open();
  const auto step = Must(trace.Load(0));
  EXPECT_THAT(NamesIn(*step), ElementsAre("x", "f", "f", "df", "w.grad", "w.grad", "loss", "w"));
  EXPECT_THAT(step->facts.tags, ElementsAre(Pair("request", "7")));
  EXPECT_THAT(ValuesOf(trace, "f", 0), ElementsAre(2));
  EXPECT_THAT(ValuesOf(trace, "f:1", 0, 1), ElementsAre(5));
  EXPECT_THAT(ValuesOf(trace, "w.grad", 0), ElementsAre(8));
  EXPECT_THAT(ValuesOf(trace, "w", 0), ElementsAre(9));
  EXPECT_THAT(ValuesOf(trace, "loss", 0), ElementsAre(0.25));
  const Entry& backward = step->layout->ops()[3];
  EXPECT_EQ(step->layout->Resolve(backward.node->inputs[0], backward)->call, 1);
  EXPECT_EQ(step->layout->Resolve(backward.node->inputs[1], backward)->call, 0);
  EXPECT_EQ(Tensor(*step, backward, 0).place().source, "m.cc:1");
  EXPECT_FALSE(trace.has_initial());
}

TEST_F(RecorderTest, KeepSelectsByGlobKindAndStep) {
  {
    Recorder recorder = Record({.keep = {"*.weight", "gradients"}, .keep_steps = "0|2-3"});
    recorder.Parameter("fc.weight", Floats{1});
    for (int i = 0; i < 5; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "fc", .outputs = {Floats{1}}});
      recorder.Log("image", Floats{1, 2});
      recorder.Gradient("fc.bias", Floats{1});
      recorder.Parameter("fc.weight", Floats{1});
      recorder.Parameter("fc.bias", Floats{1});
    }
  }
  Trace trace = Open();
  EXPECT_THAT(KeptIn(trace, kInitialStep), ElementsAre("fc.weight"));
  for (const int step : {0, 2, 3}) EXPECT_THAT(KeptIn(trace, step), ElementsAre("image", "fc.bias.grad", "fc.weight"));
  for (const int step : {1, 4}) EXPECT_THAT(KeptIn(trace, step), ElementsAre("image"));
}

TEST_F(RecorderTest, ShapesAndInterleavingsDoNotMultiplyPrograms) {
  std::mt19937 random(1);
  std::vector<std::vector<std::string>> orders(50);
  {
    Recorder recorder = Record({.keep = {"*"}});
    for (std::vector<std::string>& order : orders) {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "load", .origin = {.graph = "data"}});
      order.emplace_back("load");
      std::vector<int> streams = {0, 0, 0, 1, 1, 1}, tasks = {0, 0};
      std::shuffle(streams.begin(), streams.end(), random);
      for (const int stream : streams) {
        const int task = tasks[stream]++;
        order.push_back(std::to_string(10 * stream + task));
        const Floats output(std::vector<float>(step.number() + 1, static_cast<float>(10 * stream + task)));
        recorder.Op(
            {.name = order.back(), .outputs = {output}, .stream = stream, .task = task, .origin = {.graph = "train"}});
      }
    }
  }
  Trace trace = Open();
  for (int step = 0; step < 50; ++step) {
    EXPECT_EQ(NamesIn(*Must(trace.Load(step))), orders[step]);
    EXPECT_EQ(ValuesOf(trace, "12", step), std::vector<double>(step + 1, 12));
  }
  EXPECT_EQ(ProgramsIn(File("steps")), 2);
}

TEST_F(RecorderTest, ResolvesOverflowReportsThroughStreamAndTask) {
  {
    Recorder recorder = Record();
    auto step = recorder.BeginStep();
    recorder.Overflow(1, 3);  // Before its op.
    recorder.Op({.name = "a", .outputs = {Floats{1}}, .stream = 0, .task = 3});
    recorder.Op({.name = "b", .outputs = {Floats{1}, Floats{1}}, .stream = 1, .task = 3});
    recorder.Op({.name = "c", .outputs = {Floats{1}}, .stream = 1, .task = 4});
    recorder.Op({.name = "silent", .stream = 1, .task = 5});
    step.End();
    for (const int task : {4, 5, 9}) recorder.Overflow(1, task);  // After their step.
  }
  EXPECT_THAT(HitsOf(CheckRules({"overflow"})),
              ElementsAre("0 b:0", "0 b:1", "0 c", "0 silent", "0 (unrecorded op, stream 1 task 9)"));
}

TEST_F(RecorderTest, ALateReportCanNameItsStep) {
  {
    Recorder recorder = Record({.every = 2});
    for (int i = 0; i < 5; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "op", .outputs = {Floats{1}}, .stream = 0, .task = 1});
      if (i >= 3) recorder.Overflow(0, 1, i == 3 ? 2 : 4);
    }
  }
  EXPECT_THAT(HitsOf(CheckRules({"overflow"})), ElementsAre("2 op", "4 op"));
}

TEST_F(RecorderTest, NamesThatNeverRepeatDoNotPileUpInRollUps) {
  {
    Recorder recorder = Record();
    for (int i = 0; i < 200; ++i) {
      const auto step = recorder.BeginStep();
      for (int op = 0; op < 1000; ++op) recorder.Op({.name = std::to_string(1000 * i + op), .outputs = {Floats{1}}});
    }
  }
  size_t most_rows = 0;
  Open().ForEachRollUp(
      [](int64_t, int64_t) { return true; },
      [&](const RollUp& rollup, const std::vector<int64_t>&) { most_rows = std::max(most_rows, rollup.rows.size()); });
  EXPECT_LT(most_rows, 150'000);
  EXPECT_EQ(CheckRules({"nan"}).steps_rolled_up, 200);
}

TEST_F(RecorderTest, StreamsATensorLargerThanTheQueueAndStoresEqualBlocksOnce) {
  std::vector<float> numbers(1'500'001);
  std::mt19937 random(1);
  for (float& number : numbers) number = std::normal_distribution<float>()(random);
  {
    Recorder recorder = Record({.keep = {"*"}, .queue_bytes = 1 << 20});
    for (int i = 0; i < 4; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Parameter("frozen", Floats(numbers));
    }
  }
  Trace trace = Open();
  EXPECT_EQ(ValuesOf(trace, "frozen", 3), std::vector<double>(numbers.begin(), numbers.end()));
  EXPECT_LE(std::filesystem::file_size(File("values")), numbers.size() * sizeof(float) + 1000);
}

TEST_F(RecorderTest, MeasuresChangeWithinTheShadowBudget) {
  {
    Recorder recorder = Record({.shadow_bytes = 12});
    for (const float x : {1.0F, 2.0F}) {
      const auto step = x == 1 ? Recorder::Step() : recorder.BeginStep();
      recorder.Parameter("fits", Floats{x, 4 * x});
      recorder.Parameter("does not", Floats{x, 4 * x});
    }
  }
  const auto step = Must(Open().Load(0));
  const std::optional<Change> change = Must(FindTensor(*step, "fits")).row().change;
  ASSERT_TRUE(change);
  EXPECT_EQ(change->abs_mean, 2.5);
  EXPECT_EQ(change->abs_max, 4);
  EXPECT_FALSE(Must(FindTensor(*step, "does not")).row().change);
}

TEST_F(RecorderTest, ALaterAttemptReplacesFromItsFirstStepOn) {
  const auto run = [&](float mark, int64_t first, int count) {
    Recorder recorder = Record({.keep = {"*"}, .start_step = first});
    recorder.Parameter("w", Floats{-mark});
    for (int i = 0; i < count; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Parameter("w", Floats{mark});
    }
  };
  run(1, 0, 6);
  const std::string first_attempt = ReadFile(File("steps"));
  run(2, 3, 2);
  run(3, 0, 0);  // It never finished a step, and replaces nothing.
  Trace trace = Open();
  EXPECT_THAT(trace.steps(), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(ValuesOf(trace, "w", kInitialStep), ElementsAre(-1));
  EXPECT_THAT(ValuesOf(trace, "w", 2), ElementsAre(1));
  EXPECT_THAT(ValuesOf(trace, "w", 3), ElementsAre(2));
  EXPECT_EQ(Must(FindTensor(*trace.LoadPrevious(*Must(trace.Load(3))), "w")).summary()->max, -2);
  EXPECT_EQ(Open({.attempt = 0}).steps().size(), 6);
  EXPECT_EQ(ReadFile(File("steps")), first_attempt);
  EXPECT_EQ(Recorder::Open(path_, {.if_exists = IfExists::kError}).error().code, ErrorCode::kAlreadyExists);
}

TEST_F(RecorderTest, SamplesAndPauses) {
  {
    Recorder recorder = Record({.every = 2});
    for (int i = 0; i < 8; ++i) {
      if (i == 4) recorder.Pause();
      if (i == 5) recorder.Resume();
      const auto step = recorder.BeginStep();
      EXPECT_EQ(recorder.active(), i % 2 == 0 && i != 4);
      recorder.Log("i", i);
    }
  }
  Trace trace = Open();
  EXPECT_THAT(trace.steps(), ElementsAre(0, 2, 6));
  EXPECT_THAT(ValuesOf(trace, "i", 6), ElementsAre(6));
}

TEST_F(RecorderTest, StepsOnSeveralThreadsStayApartAcrossSegments) {
  constexpr int kThreads = 4, kStepsEach = 60;
  {
    Recorder recorder = Record({.keep = {"*"}, .segment_bytes = 8000});
    std::barrier together(kThreads);
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int t = 0; t < kThreads; ++t) {
      threads.emplace_back([&] {
        for (int i = 0; i < kStepsEach; ++i) {
          const auto step = recorder.BeginStep();
          const auto number = static_cast<float>(step.number());
          recorder.Op({.name = "a", .outputs = {Floats{number}}});
          if (i % 2 == 0) together.arrive_and_wait();
          recorder.Op({.name = "b", .outputs = {Floats{-number}}});
        }
      });
    }
  }
  for (const uint64_t trust_index_from : {uint64_t{0}, ~uint64_t{0}}) {
    Trace trace = Open({.trust_index_from = trust_index_from});
    ASSERT_EQ(trace.steps().size(), kThreads * kStepsEach);
    EXPECT_TRUE(trace.gaps().empty() && trace.attempts()[0].finished());
    for (const int64_t step : trace.steps()) {
      ASSERT_THAT(ValuesOf(trace, "a", step), ElementsAre(step));
      ASSERT_THAT(ValuesOf(trace, "b", step), ElementsAre(-step));
    }
  }
  EXPECT_TRUE(std::filesystem::exists(File("steps", 5)));
}

TEST_F(RecorderTest, AnExceptionMarksItsStepAndLosesNothing) {
  Recorder recorder = Record();
  const auto fail = [&] {
    const auto step = recorder.BeginStep();
    recorder.Log("loss", 1);
    throw std::runtime_error("diverged");
  };
  EXPECT_THROW(fail(), std::runtime_error);
  recorder.Flush();
  Trace live = Open();
  EXPECT_TRUE(Must(live.Load(0))->facts.interrupted);
  EXPECT_THAT(ValuesOf(live, "loss", 0), ElementsAre(1));
  EXPECT_FALSE(live.attempts()[0].finished());
}

TEST_F(RecorderTest, ADisabledRecorderTakesEveryCall) {
  Recorder recorder;
  auto step = recorder.BeginStep();
  recorder.Op({.name = "a", .outputs = {Floats{1}}});
  step.End();
  recorder.Flush();
  EXPECT_FALSE(recorder.active());
  EXPECT_TRUE(recorder.Close().ok());
}

constexpr int64_t kOne[] = {1};

steptape_tensor TensorOf(const float* number) {
  steptape_tensor tensor = {};
  tensor.data = number;
  tensor.dtype = STEPTAPE_FLOAT32;
  tensor.ndim = 1;
  tensor.shape = kOne;
  return tensor;
}

steptape_op_record OpOf(const char* name, const steptape_tensor* outputs, size_t count, steptape_receipt* receipts) {
  steptape_op_record op = STEPTAPE_OP_INIT;
  op.name = name;
  op.outputs = outputs;
  op.output_count = count;
  op.receipts = receipts;
  return op;
}

class CApiTest : public TraceTest {
 protected:
  ~CApiTest() override { Close(); }
  steptape_status Start() { return steptape_open(path_.c_str(), &options_, &recorder_); }
  steptape_status Close() { return steptape_close(std::exchange(recorder_, nullptr)); }

  steptape_options options_ = STEPTAPE_OPTIONS_INIT;
  steptape_recorder* recorder_ = nullptr;
};

TEST_F(CApiTest, WorksFromC) {
  ASSERT_EQ(record_from_c(path_.c_str()), 0);
  Trace trace = Open();
  EXPECT_THAT(NamesIn(*Must(trace.Load(7))), ElementsAre("fc/T", "w.grad", "broken", "loss", "w"));
  EXPECT_THAT(ValuesOf(trace, "fc/T", 7), ElementsAre(1, 3, 2, 4));
  EXPECT_EQ(CheckRules({"overflow"}).hits.at(0).place.source, "model.c:3");
  EXPECT_EQ(record_from_c(path_.c_str()), STEPTAPE_ALREADY_EXISTS);
  EXPECT_THAT(steptape_last_error(), HasSubstr("already holds a trace"));
}

TEST_F(CApiTest, HasTheDefaultsOfCpp) {
  const steptape_options& c = options_;
  const RecorderOptions cpp;
  EXPECT_EQ(std::tuple(c.queue_bytes, c.shadow_bytes, c.segment_bytes, c.budget_bytes, c.snapshot_bytes),
            std::tuple(cpp.queue_bytes, cpp.shadow_bytes, cpp.segment_bytes, cpp.budget_bytes, cpp.snapshot_bytes));
  EXPECT_EQ(std::tuple(c.every, c.start_step, c.pin_before, c.pin_after, c.trigger_cooldown),
            std::tuple(cpp.every, cpp.start_step, cpp.pin_before, cpp.pin_after, cpp.trigger_cooldown));
  EXPECT_EQ(std::tuple(c.max_stall_ms, c.close_timeout_ms, c.sync != 0, c.strict != 0),
            std::tuple(cpp.max_stall.count(), cpp.close_timeout.count(), cpp.sync, cpp.strict));
  EXPECT_EQ(std::tuple(c.if_exists, c.rank, c.world_size),
            std::tuple(STEPTAPE_IF_EXISTS_APPEND, STEPTAPE_NONE, STEPTAPE_NONE));
}

TEST_F(CApiTest, SaysWhatIsWrongWithItsOptions) {
  const auto expect = [&](steptape_status status, const char* message) {
    EXPECT_EQ(Start(), status) << message;
    EXPECT_THAT(steptape_last_error(), HasSubstr(message));
    EXPECT_EQ(recorder_, nullptr);
    options_ = STEPTAPE_OPTIONS_INIT;
  };
  options_ = {};
  expect(STEPTAPE_INVALID_ARGUMENT, "STEPTAPE_OPTIONS_INIT");
  options_.if_exists = 2;
  expect(STEPTAPE_INVALID_ARGUMENT, "if_exists is 2");
  options_.world_size = -2;
  expect(STEPTAPE_INVALID_ARGUMENT, "world_size is -2");
  const std::string absent = directory_ + "/absent.json";
  options_.dump_config = absent.c_str();
  expect(STEPTAPE_NOT_FOUND, "absent.json");
  options_.size += 8;
  expect(STEPTAPE_UNSUPPORTED, steptape_version());
  EXPECT_THAT(steptape_version(), MatchesRegex("[0-9]+\\.[0-9]+\\.[0-9]+"));
}

TEST_F(CApiTest, AStructIsReadAndWrittenOnlyUpToItsSize) {
  options_.size = offsetof(steptape_options, budget_bytes);
  options_.budget_bytes = 1;
  ASSERT_EQ(Start(), STEPTAPE_OK);
  struct {
    steptape_stats known;
    uint64_t later;
  } stats = {};
  stats.known.triggers = stats.later = 7;
  steptape_get_stats(recorder_, &stats.known, offsetof(steptape_stats, triggers));
  EXPECT_EQ(stats.known.triggers, 7);
  steptape_get_stats(recorder_, &stats.known, sizeof(stats));
  EXPECT_EQ(std::pair(stats.known.triggers, stats.later), (std::pair<uint64_t, uint64_t>(0, 0)));
}

TEST_F(CApiTest, AStructWithoutItsMacroIsAFault) {
  options_.strict = 1;
  ASSERT_EQ(Start(), STEPTAPE_OK);
  const steptape_op_record op = {};
  EXPECT_EQ(steptape_op(recorder_, &op), STEPTAPE_INVALID_ARGUMENT);
  EXPECT_THAT(steptape_last_error(), HasSubstr("STEPTAPE_OP_INIT"));
  const steptape_step_options step = {};
  EXPECT_EQ(steptape_begin_step(recorder_, &step, nullptr), STEPTAPE_INVALID_ARGUMENT);
  EXPECT_THAT(steptape_last_error(), HasSubstr("STEPTAPE_STEP_INIT"));
}

TEST_F(CApiTest, AStepTakesItsNumberAndTimes) {
  ASSERT_EQ(Start(), STEPTAPE_OK);
  steptape_step_options step = STEPTAPE_STEP_INIT;
  step.number = 5;
  step.begin_ns = 100;
  step.end_ns = 200;
  steptape_begin_step(recorder_, &step, nullptr);
  ASSERT_EQ(Close(), STEPTAPE_OK);
  Trace trace = Open();
  const StepFacts facts = Must(trace.Load(5))->facts;
  EXPECT_EQ(std::tuple(facts.begin_ns, facts.end_ns), std::tuple(100, 200));
}

TEST_F(CApiTest, OnTriggerMayRecordAnOp) {
  const char* rule = "max_gt(param=5)";
  options_.trigger = &rule;
  options_.trigger_count = 1;
  options_.context = &recorder_;
  options_.log = [](void*, const char*) {};
  options_.on_trigger = [](void* context, const steptape_trigger_info*) {
    const float small = 1;
    const steptape_tensor outputs[] = {TensorOf(&small), TensorOf(&small)};
    steptape_receipt receipts[2] = {};
    const steptape_op_record op = OpOf("inner", outputs, 2, receipts);
    steptape_op(*static_cast<steptape_recorder**>(context), &op);
  };
  ASSERT_EQ(Start(), STEPTAPE_OK);
  steptape_begin_step(recorder_, nullptr, nullptr);
  const float large = 9;
  const steptape_tensor output = TensorOf(&large);
  steptape_receipt receipts[2] = {{}, {77, 0, 0, 0}};
  const steptape_op_record op = OpOf("outer", &output, 1, receipts);
  steptape_op(recorder_, &op);
  EXPECT_EQ(std::tuple(receipts[0].step, receipts[0].row, receipts[1].step), std::tuple(0, 0U, 77));
  ASSERT_EQ(Close(), STEPTAPE_OK);
  Trace trace = Open();
  EXPECT_THAT(NamesIn(*Must(trace.Load(0))), ElementsAre("outer", "inner"));
}

TEST_F(CApiTest, ADeferredSliceGetsItsReceiptDespiteAFault) {
  options_.strict = options_.rank = 1;
  options_.world_size = 2;
  ASSERT_EQ(Start(), STEPTAPE_OK);
  steptape_begin_step(recorder_, nullptr, nullptr);
  const int64_t two = 2;
  steptape_tensor outputs[] = {TensorOf(nullptr), TensorOf(nullptr)};
  outputs[0].deferred = 1;
  outputs[0].placement = "sbp=S(0) ranks=0-1";
  outputs[0].whole_shape = &two;
  steptape_receipt receipts[2] = {};
  const steptape_op_record op = OpOf("f", outputs, 2, receipts);
  EXPECT_EQ(steptape_op(recorder_, &op), STEPTAPE_INVALID_ARGUMENT);
  EXPECT_EQ(receipts[0].owed, STEPTAPE_OWES_SUMMARY);

  int64_t whole = 0, offset = 0;
  EXPECT_EQ(steptape_slice_of(recorder_, receipts[0], 2, &whole, &offset), 0);
  EXPECT_EQ(steptape_slice_of(recorder_, receipts[0], 1, &whole, &offset), 1);
  EXPECT_EQ(std::tuple(whole, offset), std::tuple(2, 1));
  EXPECT_EQ(steptape_supply_summary(recorder_, receipts[0], nullptr), STEPTAPE_INVALID_ARGUMENT);
  const uint64_t own = 11;
  const steptape_summary summary = {1, 0, 0, 0, 0, 0, 3, 3, 3, 3, 0, 22, &own, nullptr};
  EXPECT_EQ(steptape_supply_summary(recorder_, receipts[0], &summary), STEPTAPE_OK);
}

}  // namespace
}  // namespace steptape::testing
