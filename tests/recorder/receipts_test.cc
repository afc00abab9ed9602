#include "steptape/recorder_c.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Owed = Receipt::Owed;
using ReceiptsTest = TraceTest;

constexpr int64_t kTwo[] = {2};
constexpr TensorView kOnDevice = {.dtype = DType::kFloat32, .shape = kTwo, .deferred = true};
constexpr Summary kOfOneAndThree = {.count = 2, .min = 1, .max = 3, .mean = 2, .abs_mean = 2, .deviation = 1.5};

TEST_F(ReceiptsTest, DeferredTensorsAreSuppliedWhileALaterStepRuns) {
  {
    Recorder recorder = Record({.keep = {"f:1"}, .strict = true});
    auto first = recorder.BeginStep();
    std::array<Receipt, 5> receipts;
    recorder.Op(
        {.name = "f", .outputs = {kOnDevice, kOnDevice, kOnDevice, kOnDevice, Floats{7}}, .receipts = receipts});
    EXPECT_EQ(std::tuple(receipts[0].owed, receipts[1].owed, receipts[4].owed),
              std::tuple(Owed::kSummary, Owed::kValues, Owed::kNothing));
    const auto second = recorder.BeginStep();
    recorder.Supply(receipts[0], kOfOneAndThree);
    recorder.Supply(receipts[1], Floats{4, 5});
    recorder.Supply(receipts[3], TensorView{.skipped = "it was captured"});
    recorder.Log("loss", 0.5, first.number());
    first.End();
  }
  Trace trace = Open();
  const auto step = Must(trace.Load(0));
  EXPECT_EQ(Must(FindTensor(*step, "f:0")).summary()->max, 3);
  EXPECT_THAT(ValuesOf(trace, "f:1", 0), ElementsAre(4, 5));
  EXPECT_THAT(Must(FindTensor(*step, "f:2")).WhyNotRecorded(), HasSubstr("had not delivered it"));
  EXPECT_THAT(Must(FindTensor(*step, "f:3")).WhyNotRecorded(), HasSubstr("it was captured"));
  EXPECT_THAT(ValuesOf(trace, "loss", 0), ElementsAre(0.5));
}

TEST_F(ReceiptsTest, WhatIsNotOwedIsRefused) {
  Recorder recorder = Record({.strict = true});
  auto step = recorder.BeginStep();
  Receipt receipt;
  recorder.Op({.name = "f", .outputs = {kOnDevice}, .receipts = {&receipt, 1}});
  EXPECT_THROW(recorder.Supply(receipt, Floats{1, 2, 3}), RecordingError);
  EXPECT_THROW(recorder.Supply(receipt, Summary{.count = 3}), RecordingError);
  EXPECT_THROW(recorder.Supply(receipt, Summary{.count = 2, .nan = 2, .zero = 1}), RecordingError);
  recorder.Supply(receipt, kOfOneAndThree);
  EXPECT_THROW(recorder.Supply(receipt, kOfOneAndThree), RecordingError);
  step.End();
  EXPECT_THROW(recorder.Supply(receipt, kOfOneAndThree), RecordingError);
}

TEST_F(ReceiptsTest, ARepeatIsReadOnlyIfItCannotBeTheSame) {
  {
    Recorder recorder = Record();
    Receipt first;
    auto step = recorder.BeginStep();
    recorder.Op({.name = "first", .outputs = {Floats{1}}, .receipts = {&first, 1}});
    recorder.Op({.name = "trusted", .outputs = {Floats{2}}, .same_as = &first});
    recorder.Op({.name = "longer", .outputs = {Floats{3, 3}}, .same_as = &first});
    step = recorder.BeginStep();
    recorder.Op({.name = "other", .outputs = {Floats{4}}});
    recorder.Op({.name = "later", .outputs = {Floats{5}}, .same_as = &first});
  }
  EXPECT_THAT(HitsOf(CheckRules({"max_gt(param=1.5)"})), ElementsAre("0 longer", "1 other", "1 later"));
}

TEST_F(ReceiptsTest, ACHandleSharesTheRecording) {
  Recorder recorder = Record();
  steptape_recorder* handle = recorder.NewCHandle();
  const auto step = recorder.BeginStep();
  steptape_tensor tensor = {};
  tensor.dtype = STEPTAPE_FLOAT32;
  tensor.ndim = 1;
  tensor.shape = kTwo;
  tensor.deferred = 1;
  steptape_receipt receipt;
  steptape_op_record op = STEPTAPE_OP_INIT;
  op.name = "w";
  op.kind = STEPTAPE_PARAMETER;
  op.outputs = &tensor;
  op.output_count = 1;
  op.receipts = &receipt;
  steptape_op(handle, &op);
  const steptape_summary summary = {2, 0, 0, 0, 0, 1, -1, 3, 1, 2, 2.8, 99, nullptr, nullptr};
  steptape_supply_summary(handle, receipt, &summary);
  EXPECT_EQ(steptape_close(handle), STEPTAPE_OK);
  EXPECT_FALSE(recorder.active());

  Trace trace = Open();
  const auto loaded = Must(trace.Load(0));
  const Tensor weight = Must(FindTensor(*loaded, "w"));
  EXPECT_EQ(std::tuple(weight.node().kind, weight.summary()->min, weight.summary()->fingerprint),
            std::tuple(Kind::kParameter, -1, 99));
}

}  // namespace
}  // namespace steptape::testing
