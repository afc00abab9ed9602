#include "replayer/analysis/diff/diff.h"

#include <fmt/format.h>

#include <filesystem>
#include <map>
#include <random>
#include <set>

#include "replayer/rerun/extract.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using DiffTest = TraceTest;

// A chain of ops of a few types, named as PyTorch's are: by how many of their type came before.
struct Chain {
  std::vector<int> types;
  std::string scope = "net";
  std::set<size_t> copies_before = {};  // Ops that change nothing, and shift names.
  std::optional<size_t> bent = {};

  // Returns the name of each op that is no copy.
  std::vector<std::string> Record(const std::string& path) const {
    Recorder recorder = Must(Recorder::Open(path));
    const Recorder::Step step = recorder.BeginStep();
    std::vector<std::string> names;
    std::map<int, int> counts;
    std::string last = "x";
    float value = 1;
    recorder.Input(last, Floats{value});
    const auto add = [&](int type, const char* source) {
      const std::string name = fmt::format("{}/op{}-{}", scope, type, counts[type]++);
      recorder.Op({.name = name,
                   .type = fmt::format("op{}", type),
                   .inputs = {last},
                   .outputs = {Floats{value}},
                   .origin = {.source = source}});
      last = name;
    };
    for (size_t i = 0; i < types.size(); ++i) {
      if (copies_before.contains(i)) add(types[i], "net.py:1");
      value += bent == i ? 0.5F : 1.0F;
      add(types[i], "net.py:2");
      names.push_back(last);
    }
    return names;
  }
};

TEST_F(DiffTest, FindsTheBentOpAmongInsertedOnesAndOtherNames) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    Chain a = {std::vector<int>(1 + random() % 400)};
    for (int& type : a.types) type = static_cast<int>(random() % 3);
    Chain b = a;
    if (trial % 3 == 0) b.scope = "renamed";
    if (trial % 2 == 0) b.bent = random() % a.types.size();
    for (Chain* chain : {&a, &b, &b, &b}) {
      const size_t place = random() % a.types.size();
      const bool crowded = a.copies_before.contains(place) || (b.bent && place + 1 >= *b.bent && place <= *b.bent + 1);
      if (!crowded) chain->copies_before.insert(place);
    }
    const std::string ours = fmt::format("{}/a{}", directory_, trial),
                      theirs = fmt::format("{}/b{}", directory_, trial);
    a.Record(ours);
    const std::vector<std::string> names = b.Record(theirs);
    const DiffReport report = Must(Diff(ours, theirs, {}));
    EXPECT_EQ(report.first ? report.first->place().tensor : "", b.bent ? names[*b.bent] : "") << "trial " << trial;
  }
}

TEST_F(DiffTest, APackedTraceCutAnywhereGivesItsStepOrNone) {
  Chain{{0, 1, 2}}.Record(path_);
  Trace trace = Open();
  const std::string packed = directory_ + "/packed", cut = directory_ + "/cut";
  Must(Extract(trace, StepSet::All(), packed));
  const std::string whole = ReadFile(packed);
  size_t readable = 0;
  for (size_t size = 0; size <= whole.size(); size += 8) {
    WriteFile(cut, whole.substr(0, size));
    const Result<DiffReport> report = Diff(path_, cut, {});
    if (!report.ok()) continue;
    EXPECT_FALSE(report->first) << size;
    readable += report->tensors == 4 ? 1 : 0;
  }
  EXPECT_GT(readable, 0);
  EXPECT_LT(readable, whole.size() / 8);
}

TEST_F(DiffTest, AttemptsWithOtherNumbersOfRanksCompareOnlyWholeTensors) {
  for (const uint32_t ranks : {1, 2}) {
    Recorder recorder = Record({.rank = 0, .world_size = ranks});
    const auto step = recorder.BeginStep();
    recorder.Input("batch", Floats(std::vector<float>(2 / ranks, 1)));
    recorder.Parameter("w", Floats{3});
  }
  const DiffReport report = Must(Diff(path_, path_, {.a = {.attempt = 0}, .b = {.attempt = 1}}));
  EXPECT_EQ(report.first ? report.first->place().tensor : "", "");
  EXPECT_EQ(report.tensors, 1);
}

TEST_F(DiffTest, WhatNeitherRunCouldReadIsUndecidedUnlessItIsLeftOutOrUndefined) {
  const auto equal = [&](std::string_view reason, const std::vector<std::string>& exclude) {
    std::filesystem::remove_all(path_);
    {
      Recorder recorder = Record({.exclude = exclude});
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "read", .outputs = {Floats{1}}});
      recorder.Op({.name = "unread", .outputs = {TensorView{.skipped = reason}}});
    }
    return Must(Diff(path_, path_, {})).equal();
  };
  EXPECT_EQ(equal("sparse", {}), std::nullopt);
  EXPECT_EQ(equal("sparse", {"unread"}), true);
  EXPECT_EQ(equal("it is a workspace, and only partly written", {}), true);
  EXPECT_EQ(equal("part of it may still be uninitialised", {}), true);
}

}  // namespace
}  // namespace steptape::testing
