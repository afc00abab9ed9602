#include <cstddef>
#include <filesystem>
#include <tuple>
#include <utility>

#include "steptape/recorder_c.h"
#include "tests/support/scratch.h"

extern "C" int record_from_c(const char* path);

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;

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

TEST_F(CApiTest, NotesAnEarlyEnd) {
  options_.strict = 1;
  ASSERT_EQ(Start(), STEPTAPE_OK);
  int64_t step = 0;
  ASSERT_EQ(steptape_begin_step(recorder_, nullptr, &step), STEPTAPE_OK);
  EXPECT_EQ(steptape_note_early_end(recorder_, STEPTAPE_END_EXCEPTION, "ENOMEM", nullptr, "model.c:9"), STEPTAPE_OK);
  EXPECT_EQ(steptape_note_early_end(recorder_, 0, "", "", ""), STEPTAPE_INVALID_ARGUMENT);
  Close();
  const Trace trace = Open();
  const Ending ending = trace.attempts().back().ending.value_or(Ending());
  EXPECT_EQ(ending.cause, Ending::Cause::kException);
  EXPECT_EQ(std::tie(ending.type, ending.message, ending.source), std::tuple("ENOMEM", "", "model.c:9"));
}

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
