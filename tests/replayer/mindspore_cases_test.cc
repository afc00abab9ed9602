// Results recorded from MindSpore itself. Each case goes through a real trace.
#include <cfloat>
#include <cmath>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>

#include "replayer/debugger/tensor_messages.h"
#include "replayer/timeline/timeline.h"
#include "replayer/watch/recorded_evidence.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using Json = nlohmann::json;

constexpr std::array<int64_t, 1> kEmpty = {0};

double Number(const Json& json) { return json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>(); }

std::vector<double> NumbersIn(const Json& list) {
  std::vector<double> numbers;
  for (const Json& item : list) numbers.push_back(Number(item));
  return numbers;
}

void ExpectClose(double got, double want) {
  EXPECT_TRUE(got == want || std::abs(got - want) <= 1e-6 * std::abs(want)) << got << " " << want;
}

Evaluator EvaluatorOf(const Json& watchpoint) {
  std::vector<Parameter> parameters;
  for (const Json& parameter : watchpoint["params"])
    parameters.push_back({parameter["name"], Number(parameter["value"]), parameter["disabled"]});
  return Must(Evaluator::Make(static_cast<Condition>(watchpoint["condition"].get<int>()), parameters));
}

void ExpectParameters(const Verdict& verdict, const Json& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_EQ(verdict.parameters.at(i).hit, expected[i]["hit"].get<bool>());
    ExpectClose(verdict.parameters.at(i).actual_value, Number(expected[i]["actual_value"]));
  }
}

class StoredTensor {
 public:
  explicit StoredTensor(const Json& json)
      : shape_(json["shape"].get<std::vector<int64_t>>()), half_(json["dtype"] == "float16") {
    for (const double value : NumbersIn(json["values"])) {
      floats_.push_back(static_cast<float>(value));
      const int exponent = std::max(std::ilogb(value), -14);  // The values are exact in their dtype.
      if (half_)
        halves_.push_back((value < 0) << 15 |
                          (((exponent + 14) << 10) + std::lround(std::ldexp(std::abs(value), 10 - exponent))));
    }
  }
  operator TensorView() const {
    return half_ ? TensorView{halves_.data(), DType::kFloat16, shape_} : ViewOf(floats_.data(), shape_);
  }

 private:
  std::vector<int64_t> shape_;
  bool half_;
  std::vector<float> floats_;
  std::vector<uint16_t> halves_;
};

class MindSporeCases : public TraceTest {
 protected:
  void SetUp() override {
    const char* given = std::getenv("STEPTAPE_OUTSIDE_DATA");
    data_ = std::string(given != nullptr ? given : "../shared/data") + "/watchpoints/";
    if (!std::filesystem::exists(data_)) GTEST_SKIP() << "there is no " << data_ << "; set STEPTAPE_OUTSIDE_DATA";
  }
  Json Load(const std::string& name) const { return Json::parse(ReadFile(data_ + name)); }

  Verdict Evaluate(const Json& test, const RecorderOptions& options);
  void RecordStore(const Json& test, const Json& tensors);

  std::string data_;
};

Verdict MindSporeCases::Evaluate(const Json& test, const RecorderOptions& options) {
  std::filesystem::remove_all(path_);
  const Evaluator evaluator = EvaluatorOf(test);
  const bool initial = evaluator.condition() == Condition::kInitialization;
  const Numbers<double> current(NumbersIn(test["current"]));
  {
    Recorder recorder = Record(options);
    if (initial || !test["previous"].is_null())
      recorder.Parameter("x", initial ? current : Numbers<double>(NumbersIn(test["previous"])));
    const auto step = recorder.BeginStep();
    test["previous"].is_null() ? recorder.Op({.name = "x", .outputs = {current}}) : recorder.Parameter("x", current);
  }
  Trace trace = Open();
  Timeline timeline(trace, PreviousValues::kHeldTensors);
  timeline.watchpoints().Set(1, {evaluator, [](const Entry&, uint32_t) { return true; }});
  const std::vector<Hit> hits = initial ? timeline.Recheck() : Must(timeline.RunStep());
  if (!hits.empty()) return hits[0].verdict;
  // The engine keeps a miss to itself, and the cases give its actual values too.
  const Tensor tensor = Must(FindTensor(*timeline.step(), "x"));
  const Verdict miss = evaluator.Evaluate(RecordedEvidence(trace, tensor, true));
  EXPECT_FALSE(miss.reported());
  return miss;
}

TEST_F(MindSporeCases, SingleEvaluations) {
  // Where MindSpore errs: hit, error code and the first actual value that is not 0.
  const std::map<std::string, std::tuple<bool, uint32_t, double>> right_answers = {
      {"c18_epsilon_ignored", {true, 0, 1.44375}},
      {"c19_epsilon_ignored", {false, 0, 1.44375}},
      {"c18_prev_nan", {false, 4, 0}},
      {"c18_prev_inf", {false, 4, 0}},
      {"c18_size_differs", {false, 4, 0}},
      {"c19_prev_nan", {false, 4, 0}},
      {"c19_prev_inf", {false, 4, 0}},
      {"c19_size_differs", {false, 4, 0}},
      {"c20_prev_nan", {false, 4, 0}},
      {"c20_prev_inf", {false, 4, 0}},
      {"c20_size_differs", {false, 4, 0}},
      {"c20_equal_nan_ignored", {true, 0, 0}},
      {"c15_mean_overflows", {true, 0, 0}}};
  const Json cases = Load("evaluator_cases.json")["cases"];
  ASSERT_EQ(cases.size(), 93);
  for (const Json& test : cases) {
    SCOPED_TRACE(test["id"].get<std::string>());
    const Verdict from_values = Evaluate(test, {.keep = {"*"}, .shadow_bytes = 0});
    const Verdict from_summaries = Evaluate(test, {});
    for (const Verdict& verdict :
         {from_values, from_summaries.error_code == kErrorNotRecorded ? from_values : from_summaries}) {
      const Json& expected = test["expected"];
      if (test.value("upstream_fault", false)) {
        const auto& [hit, error_code, actual_value] = right_answers.at(test["id"]);
        EXPECT_EQ(std::pair(verdict.hit, verdict.error_code), std::pair(hit, error_code));
        ExpectClose(verdict.parameters[0].actual_value + verdict.parameters[3].actual_value, actual_value);
      } else if (test.value("decided_by_last_bit", false)) {
        const double actual = verdict.parameters[0].actual_value, threshold = test["params"][0]["value"];
        ExpectClose(actual, threshold);
        EXPECT_EQ(verdict.hit, test["condition"].get<int>() % 2 == 1 ? actual > threshold : actual < threshold);
      } else {
        EXPECT_EQ(verdict.hit, expected["hit"].get<bool>());
        EXPECT_EQ(verdict.error_code, expected["error_code"].get<uint32_t>());
        ExpectParameters(verdict, expected["params"]);
      }
    }
  }
}

void MindSporeCases::RecordStore(const Json& test, const Json& tensors) {
  std::filesystem::remove_all(path_);
  Recorder recorder = Record();
  for (int iteration = 0; iteration <= 3; ++iteration) {
    const auto step = recorder.BeginStep();
    for (const Json& item : test["store"]) {
      if (item["iteration"] != iteration) continue;
      const StoredTensor tensor(tensors[item["tensor"].get<std::string>()]);
      const std::string name = item["node"];
      std::vector<TensorView> outputs(item["slot"].get<size_t>(), {.dtype = DType::kFloat32, .shape = kEmpty});
      outputs.push_back(tensor);
      if (name.find("/Parameter[") != std::string::npos) {
        recorder.Parameter(name, tensor);
      } else {
        recorder.Op({.name = name,
                     .outputs = outputs,
                     .stream = item.value("stream_id", kNoId),
                     .task = item.value("task_id", kNoId)});
      }
    }
    for (const Json& event : test.value("overflow_events", Json::array())) {
      if (event["iteration"] == iteration) recorder.Overflow(event["stream_id"], event["task_id"]);
    }
  }
}

TEST_F(MindSporeCases, WatchpointSessions) {
  const Json golden = Load("golden.json");
  ASSERT_EQ(golden["watchpoint_cases"].size(), 11);
  for (const Json& test : golden["watchpoint_cases"]) {
    SCOPED_TRACE(test["id"].get<std::string>());
    RecordStore(test, golden["tensors"]);
    Trace trace = Open();
    Timeline timeline(trace, PreviousValues::kAllTensors);
    for (const Json& command : test["steps"]) {
      if (command["op"] == "remove") timeline.watchpoints().Remove(command["id"]);
      if (command["op"] == "add") {
        timeline.watchpoints().Set(
            command["id"], {EvaluatorOf(command), [&nodes = command["nodes"]](const Entry& entry, uint32_t) {
                              return std::any_of(nodes.begin(), nodes.end(),
                                                 [&](const Json& node) { return node["node"] == entry.node->name; });
                            }});
      }
      if (command["op"] != "check") continue;
      Must(timeline.RunWholeStep(command["iteration"]));
      const std::vector<Hit> hits = timeline.Recheck();
      ASSERT_EQ(hits.size(), command["expect_count"].get<size_t>());
      for (size_t i = 0; command.contains("expect_hits") && i < hits.size(); ++i) {
        const Json& expected = command["expect_hits"][i];
        EXPECT_EQ(Json::array({hits[i].tensor.node().name, hits[i].tensor.slot(), hits[i].watchpoint,
                               hits[i].verdict.error_code}),
                  Json::array({expected["node"], expected["slot"], expected["watchpoint_id"], expected["error_code"]}));
        ExpectParameters(hits[i].verdict, expected["params"]);
      }
    }
  }
}

TEST_F(MindSporeCases, StatisticsOfProfiles15And16) {
  const Json golden = Load("golden.json");
  {
    Recorder recorder = Record();
    for (const auto& item : golden["tensors"].items()) recorder.Input(item.key(), StoredTensor(item.value()));
  }
  const auto step = Must(Open().Load(kInitialStep));
  int checked = 0;
  for (const Json& test : golden["statistics_cases"]) {
    if (test["profile"] != "1.5" && test["profile"] != "1.6") continue;
    SCOPED_TRACE(test["id"].get<std::string>());
    ++checked;
    std::optional<Tensor> tensor;
    if (!test["tensor"].is_null()) tensor = Must(FindTensor(*step, test["tensor"].get<std::string>()));
    const debugger::TensorSummary message = StatisticsMessage(tensor, std::nullopt);
    const debugger::Statistics& s = message.statistics();
    const Summary summary = tensor ? *tensor->summary() : Summary();
    // MindSpore's record spells "there is none" as the far end of double, where a summary has NaN.
    const Json got = {
        {"data_size", message.tensor_base().data_size()},
        {"dtype", message.tensor_base().data_type()},
        {"shape", std::vector(message.tensor_base().shape().begin(), message.tensor_base().shape().end())},
        {"is_bool", s.is_bool()},
        {"max_value", std::isnan(summary.max) ? -DBL_MAX : s.max_value()},
        {"min_value", std::isnan(summary.min) ? DBL_MAX : s.min_value()},
        {"avg_value", s.avg_value()},
        {"count", s.count()},
        {"neg_zero_count", s.neg_zero_count()},
        {"pos_zero_count", s.pos_zero_count()},
        {"nan_count", s.nan_count()},
        {"neg_inf_count", s.neg_inf_count()},
        {"pos_inf_count", s.pos_inf_count()},
        {"zero_count", s.zero_count()},
        {"csv_min_max_avg_null", std::isnan(summary.min) && std::isnan(summary.max) && std::isnan(summary.mean)}};
    for (const auto& field : test["expected"].items()) {
      if (field.value().is_number_float()) {
        ExpectClose(got.at(field.key()), field.value());
      } else {
        EXPECT_EQ(got.at(field.key()), field.value()) << field.key();
      }
    }
  }
  EXPECT_EQ(checked, 9);
}

}  // namespace
}  // namespace steptape::testing
