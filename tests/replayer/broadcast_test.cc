#include "replayer/debugger/broadcast.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> Commands(const std::vector<std::string>& texts) {
  std::vector<debugger::EventReply> replies;
  for (const std::string& text : texts)
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &replies.emplace_back()));
  std::vector<std::string> commands;
  for (const debugger::EventReply& command : CommandsAmong(replies)) commands.push_back(command.ShortDebugString());
  return commands;
}

constexpr const char* kRun = R"(run_cmd { run_level: "step" run_steps: 1 })";
constexpr const char* kView = R"(view_cmd { tensors { node_name: "a" } })";
constexpr const char* kDelete = "set_cmd { delete: true id: 2 }";

TEST(Broadcast, CopiesAreOneCommandButEachViewIsItsOwn) {
  EXPECT_THAT(Commands({kRun, kRun, kRun}), ElementsAre(kRun));
  EXPECT_THAT(Commands({kView, kView}), ElementsAre(kView, kView));
}

TEST(Broadcast, AWatchpointLosesWhatTheOtherWaitsAddedToIt) {
  const std::string node = R"(watch_nodes { node_name: "a" } )", parameter = R"(params { name: "max_gt" value: 1 } )";
  const std::string once = "set_cmd { " + node + "watch_condition { " + parameter + "} id: 1 }";
  const std::string twice = "set_cmd { " + node + node + "watch_condition { " + parameter + parameter + "} id: 1 }";
  EXPECT_THAT(Commands({once, twice}), ElementsAre(once));
}

TEST(Broadcast, ARunComesAfterTheEdits) { EXPECT_THAT(Commands({kRun, kDelete, kRun}), ElementsAre(kDelete, kRun)); }

}  // namespace
}  // namespace steptape::testing
