// The client against a scripted server, for what the real one cannot be made to do. tests/end_to_end has the real one.
#include "replayer/debugger/replay.h"

#include <fmt/core.h>
#include <google/protobuf/text_format.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <deque>
#include <mutex>
#include <sstream>

#include "debug_grpc.grpc.pb.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Reply = debugger::EventReply;
template <typename T>
using Reader = grpc::ServerReader<T>;

// Answers each wait with the next command, then with "exit", and notes what it hears.
class ScriptedServer final : public debugger::EventListener::Service {
 public:
  std::string version = "2.3.0";
  bool refuses_graphs = false;
  std::deque<std::string> commands;
  std::vector<std::string> heard;
  std::vector<debugger::GraphProto> graphs;
  std::atomic<int> heartbeats = 0;

  grpc::Status SendMetadata(grpc::ServerContext*, const debugger::Metadata* hello, Reply* reply) override {
    heard.push_back(hello->training_done() ? "done"
                                           : fmt::format("hello {} at {}", hello->ms_version(), hello->cur_step()));
    reply->set_version_matched(hello->ms_version() == version);
    return {};
  }
  grpc::Status WaitCMD(grpc::ServerContext*, const debugger::Metadata* at, Reply* reply) override {
    const std::string position =
        fmt::format("at {}{}{}", at->cur_step(), at->cur_node().empty() ? "" : " ", at->cur_node());
    if (position != last_position_) heard.push_back(last_position_ = position);
    EXPECT_TRUE(
        google::protobuf::TextFormat::ParseFromString(commands.empty() ? "exit: true" : commands.front(), reply));
    if (!commands.empty()) commands.pop_front();
    return {};
  }
  grpc::Status SendGraph(grpc::ServerContext* context, Reader<debugger::Chunk>* chunks, Reply* reply) override {
    return SendMultiGraphs(context, chunks, reply);
  }
  grpc::Status SendMultiGraphs(grpc::ServerContext*, Reader<debugger::Chunk>* chunks, Reply*) override {
    std::string bytes;
    for (debugger::Chunk chunk; chunks->Read(&chunk);) {
      bytes += chunk.buffer();
      if (!chunk.finished()) continue;
      EXPECT_TRUE(graphs.emplace_back().ParseFromString(std::exchange(bytes, "")));
    }
    return refuses_graphs ? grpc::Status(grpc::StatusCode::UNKNOWN, "no") : grpc::Status();
  }
  grpc::Status SendTensors(grpc::ServerContext*, Reader<debugger::TensorProto>* tensors, Reply*) override {
    for (debugger::TensorProto tensor; tensors->Read(&tensor);) {
      heard.push_back(fmt::format("{}{} type {}, {} bytes{}", tensor.node_name(), tensor.iter(),
                                  static_cast<int>(tensor.data_type()), tensor.tensor_content().size(),
                                  tensor.finished() ? "" : " so far"));
    }
    return {};
  }
  grpc::Status SendWatchpointHits(grpc::ServerContext*, Reader<debugger::WatchpointHit>* hits, Reply*) override {
    heard.emplace_back("hits");
    for (debugger::WatchpointHit hit; hits->Read(&hit);)
      heard.back() += fmt::format(" {}!{}", hit.tensor().node_name(), hit.error_code());
    return {};
  }
  grpc::Status SendHeartbeat(grpc::ServerContext*, const debugger::Heartbeat*, Reply*) override {
    ++heartbeats;
    return {};
  }

 private:
  std::string last_position_;
};

constexpr const char* kStep = "run_cmd { run_level: 'step' run_steps: 1 }";
constexpr const char* kNode = "run_cmd { run_level: 'node' node_name: '' }";
constexpr const char* kPause = "status: PENDING";

class ReplayTest : public TraceTest {
 protected:
  void RecordSteps(const RecorderOptions& options) {
    Recorder recorder = Record(options);
    recorder.Parameter("w", Floats{1});
    for (int i = 0; i < 3; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "a", .inputs = {"w"}, .outputs = {Floats{1, 2, 3}}, .origin = {.source = "m.py:7"}});
      recorder.Op({.name = "b", .outputs = {Floats{}}});
      recorder.Parameter("w", Floats{2, 2});
    }
  }

  Result<ReplayResult> Run(std::deque<std::string> commands, ReplayOptions options = {}) {
    service_.commands = std::move(commands);
    int port = 0;
    const auto server = grpc::ServerBuilder()
                            .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                            .RegisterService(&service_)
                            .BuildAndStart();
    options.address = fmt::format("127.0.0.1:{}", port);
    Trace trace = Open();
    return Replay(trace, options);
  }

  ScriptedServer service_;
};

TEST_F(ReplayTest, FallsBackToTheOldServerAndSparesItHeartbeats) {
  RecordSteps({});
  service_.version = "1.3.0";
  EXPECT_EQ(Must(Run({kPause, kPause})).version, "1.3.0");
  EXPECT_THAT(service_.heard, ElementsAre("hello 2.3.0 at 0", "hello 1.3.0 at 0", "at 0", "done"));
  EXPECT_EQ(service_.graphs.at(0).node(0).source_address(), "# In file m.py(7)/a/");
  EXPECT_EQ(service_.graphs.at(0).node(0).name(), "1");
  EXPECT_EQ(service_.heartbeats, 0);
}

TEST_F(ReplayTest, SendsHeartbeatsWhileItWaits) {
  RecordSteps({});
  Must(Run(std::deque<std::string>(5, kPause)));
  EXPECT_GE(service_.heartbeats, 1);
}

TEST_F(ReplayTest, GivesUpOnAServerThatRefusesOrDropsIt) {
  RecordSteps({});
  service_.version = "9.9.9";
  EXPECT_THAT(MessageOf(Run({})), HasSubstr("accepts none of the MindSpore versions 2.3.0, 1.3.0"));
  service_.heard.clear();
  EXPECT_THAT(MessageOf(Run({"status: FAILED", kStep}, {.versions = {"9.9.9"}})), HasSubstr("dropped the replay"));
  EXPECT_THAT(service_.heard, ElementsAre("hello 9.9.9 at 0", "at 0"));
  service_.refuses_graphs = true;
  EXPECT_THAT(MessageOf(Run({}, {.versions = {"9.9.9"}})), HasSubstr("refused the graph"));
}

TEST_F(ReplayTest, ShowsTheLastStepAndEndsOnlyWhenRunPastIt) {
  RecordSteps({.start_step = 10});
  const ReplayResult result =
      Must(Run({kNode, kNode, kNode, kStep, "run_cmd { run_level: 'recheck' }", kStep, kStep}, {.start_step = 11}));
  EXPECT_THAT(service_.heard,
              ElementsAre("hello 2.3.0 at 0", "at 11", "at 12 Default/a", "at 12 Default/b", "at 12", "at 13", "done"));
  EXPECT_EQ(result.ending, ReplayResult::Ending::kRanToTheEnd);
  EXPECT_EQ(service_.commands.size(), 1);
}

TEST_F(ReplayTest, AnswersEveryViewAndShowsNothingEarly) {
  RecordSteps({.keep = {"*"}});
  const std::string view =
      "view_cmd { tensors { node_name: 'Default/b' slot: '0' } tensors { node_name: 'nobody' slot: '0' } "
      "tensors { node_name: 'Default/w.weight' slot: '0' truncate: true } "
      "tensors { node_name: 'Default/w.weight' slot: '0' truncate: true iter: 'prev' } }";
  Must(Run({kNode, view, kStep, view}));
  EXPECT_THAT(std::span(service_.heard).subspan(2),
              ElementsAre("at 1 Default/a", "Default/b type 0, 0 bytes", "nobody type 0, 0 bytes",
                          "Default/w.weight type 11, 4 bytes", "Default/w.weightprev type 0, 0 bytes", "at 1",
                          "Default/b type 11, 0 bytes", "nobody type 0, 0 bytes", "Default/w.weight type 11, 8 bytes",
                          "Default/w.weightprev type 11, 4 bytes", "done"));
}

TEST_F(ReplayTest, SaysNotRecordedOnceForEachWatchpointAndTensor) {
  RecordSteps({});
  const std::string set =
      "set_cmd { id: 1 watch_nodes { node_name: 'Default/a' } watch_condition { condition: tensor_range "
      "params { name: 'range_end_inclusive' value: 2 } params { name: 'range_percentage_gt' value: 1 } } }";
  Must(Run({set, kStep, kStep, kStep, kStep}));
  EXPECT_THAT(std::span(service_.heard).subspan(2),
              ElementsAre("hits Default/a!16", "at 1 Default/a", "at 1", "at 2", "at 3", "done"));
}

TEST_F(ReplayTest, AWatchedNodeThatAnIncompleteStepLacksIsNotRecorded) {
  {
    Recorder recorder = Record();
    for (int i = 0; i < 2; ++i) {
      const auto step = recorder.BeginStep();
      if (i == 1) recorder.Pause();
      recorder.Op({.name = "a", .outputs = {Floats{1}}});
    }
  }
  std::string said;
  Must(Run({"set_cmd { id: 1 watch_nodes { node_name: 'Default/a' } }", kStep, kStep},
           {.notify = [&](const std::string& message) { said = message; }}));
  EXPECT_THAT(std::span(service_.heard).subspan(2), ElementsAre("at 1", "hits Default/a!16", "at 2", "done"));
  EXPECT_THAT(said, HasSubstr("step 1: part of the step is missing"));
}

TEST_F(ReplayTest, OnAscendItStopsOnlyWhenAStepEnds) {
  RecordSteps({});
  const std::string set =
      "set_cmd { id: 1 watch_nodes { node_name: 'Default' node_type: 'scope' } "
      "watch_condition { condition: max_gt params { name: 'param' value: 2 hit: true } } }";
  Must(Run({set, kStep, "set_cmd { id: 1 delete: true }", kStep}, {.backend = "Ascend"}));
  EXPECT_THAT(std::span(service_.heard).subspan(2), ElementsAre("hits Default/a!0", "at 1", "at 2", "done"));
}

TEST_F(ReplayTest, CutsEachLargeGraphIntoChunksThatParse) {
  {
    Recorder recorder = Record();
    const auto step = recorder.BeginStep();
    for (const char* graph : {"first", "second"}) {
      for (int i = 0; i < 1500; ++i) recorder.Op({.name = fmt::format("{:3000}", i), .origin = {.graph = graph}});
    }
  }
  Must(Run({}));
  ASSERT_EQ(service_.graphs.size(), 2);
  EXPECT_GT(service_.graphs[1].ByteSizeLong(), 4 << 20);
  EXPECT_EQ(service_.graphs[1].name(), "kernel_graph_1");
  EXPECT_EQ(service_.graphs[1].node_size(), 1500);
  EXPECT_EQ(service_.graphs[1].node(0).name(), "1");
}

TEST(ResolveAddress, CompletesFromTheEnvironment) {
  unsetenv("MS_DEBUGGER_HOST");
  unsetenv("MS_DEBUGGER_PORT");
  EXPECT_EQ(Must(ResolveAddress("")), "localhost:50051");
  setenv("MS_DEBUGGER_HOST", "::1", 1);
  setenv("MS_DEBUGGER_PORT", "7", 1);
  EXPECT_EQ(Must(ResolveAddress("")), "[::1]:7");
  EXPECT_EQ(Must(ResolveAddress("8")), "[::1]:8");
  EXPECT_EQ(Must(ResolveAddress("127.0.0.255")), "127.0.0.255:7");
  EXPECT_EQ(Must(ResolveAddress("[::1]:9")), "[::1]:9");
  EXPECT_THAT(MessageOf(ResolveAddress("localhost:70000")), HasSubstr("not a port"));
  EXPECT_THAT(MessageOf(ResolveAddress("http://localhost:1")), HasSubstr("not a host"));
  setenv("MS_DEBUGGER_PORT", "x", 1);
  EXPECT_THAT(MessageOf(ResolveAddress("")), HasSubstr("in MS_DEBUGGER_PORT"));
}

TEST_F(ReplayTest, AJumpSendsItsHitsOnceAndSortsThemOnlyAfterARefusal) {
  RecordSteps({});
  const std::string script = directory_ + "/script", transcript = directory_ + "/transcript";
  // The watchpoint of each hit that is sent, and how many the server took.
  const auto play = [&](const std::string& answers) {
    WriteFile(script, "watch max_gt(param=1) on a\nwatch max_gt(param=2) on a\ngoto 1\n" + answers);
    Trace trace = Open();
    const ReplayResult result = Must(Replay(trace, {.script = script, .transcript = transcript}));
    std::string ids;
    std::istringstream lines(ReadFile(transcript));
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("> SendWatchpointHits")) ids += line.at(line.find(" id: ") + 5);
    }
    return fmt::format("{}, {} taken", ids, result.hits_sent);
  };
  EXPECT_EQ(play(""), "12, 2 taken");
  const std::string ok = "< SendWatchpointHits ok\n", refused = "< SendWatchpointHits refused\n";
  EXPECT_EQ(play(ok + refused + refused + ok), "12122, 1 taken");
}

}  // namespace
}  // namespace steptape::testing
