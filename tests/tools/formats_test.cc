#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "tests/support/scratch.h"
#include "tools/convert/formats/event_file.h"
#include "tools/convert/formats/file_name.h"
#include "tools/convert/formats/graph.h"

namespace steptape::testing {
namespace {

using convert::GraphFile;
using Json = nlohmann::json;

void ExpectType(const GraphFile::Type& type, const Json& expected) {
  EXPECT_EQ(static_cast<int>(type.dtype), expected.value("elem_type", 0));
  EXPECT_EQ(type.shape, expected.value("shape", std::vector<int64_t>()));
}

void ExpectNode(const GraphFile::Node& node, const Json& expected) {
  EXPECT_EQ(Json({node.id, node.type, node.name, node.inputs}),
            Json({expected["name"], expected["op_type"], expected["full_name"], expected["inputs"]}));
  ExpectType(node.outputs.at(0), expected["output"]);
}

TEST(FormatsTest, ReadsMindSporesOwnGraphFiles) {
  const char* given = std::getenv("STEPTAPE_OUTSIDE_DATA");
  const std::string folder = std::string(given != nullptr ? given : "../shared/data") + "/foreign/";
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << "there is no " << folder << "; set STEPTAPE_OUTSIDE_DATA";
  const Json all = Json::parse(ReadFile(folder + "expected.json"));
  for (const std::string name : {"graphs/lenet.pb", "graphs/ms_output_after_hwopt_0.pb"}) {
    const Json& expected = all.at(name);
    const GraphFile graph = Must(convert::ParseGraph(ReadFile(folder + name)));
    ASSERT_EQ(Json({graph.name, graph.nodes.size(), graph.parameters.size(), graph.constants.size()}),
              Json({expected["graph_name"], expected["nodes"], expected["parameters"], expected["constants"]}));
    for (size_t i = 0; const Json& node : expected["first_nodes"]) ExpectNode(graph.nodes[i++], node);
    ExpectNode(graph.nodes.back(), expected["last_node"]);
    for (size_t i = 0; const Json& parameter : expected["first_parameters"]) {
      EXPECT_EQ(graph.parameters[i].name, parameter["name"].get<std::string>());
      ExpectType(graph.parameters[i++].type, parameter["type"]);
    }
    for (size_t i = 0; const Json& key : expected["first_constants"])
      EXPECT_EQ(graph.constants[i++].key, key.get<std::string>());
  }
}

TEST(FormatsTest, AnEventFileBeginsAsTensorBoardsDo) {
  std::string hex;
  for (const char byte : convert::VersionRecord(1.0)) hex += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  EXPECT_EQ(hex, "1800000000000000a37f4b2209000000000000f03f1a0d627261696e2e4576656e743a3286bf577a");
}

TEST(FormatsTest, NamesSortByTheirNumbers) {
  const std::vector<std::string> sorted = {"a", "a01", "a1", "a2b", "a10", "a10b9", "a10b10", "b"};
  std::vector<std::string> names(sorted.rbegin(), sorted.rend());
  std::ranges::sort(names, convert::NaturallyBefore);
  EXPECT_EQ(names, sorted);
}

}  // namespace
}  // namespace steptape::testing
