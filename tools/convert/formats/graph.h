#pragma once

#include <optional>
#include <string>
#include <vector>

#include "steptape/dtype.h"
#include "steptape/result.h"

namespace steptape::convert {

// A MindSpore graph file. Its text is valid UTF-8.
struct GraphFile {
  struct Type {
    DType dtype = DType::kUnknown;  // For what is no tensor of numbers.
    std::vector<int64_t> shape = {};
  };
  struct Node {
    std::string id;    // What inputs call it.
    std::string name;  // With its scope.
    std::string type;
    std::string scope;
    std::string source;               // "file:line": the innermost that is not MindSpore's own, if there is one.
    std::vector<std::string> inputs;  // A node's id, a parameter's name or a constant's key.
    std::vector<Type> outputs;
  };
  struct Parameter {
    std::string name;
    Type type;
  };
  struct Constant {
    std::string key;
    std::string name;  // As in dumps, "data-3", or else the key.
    std::optional<int64_t> integer;
  };

  std::string name;
  std::vector<Node> nodes;
  std::vector<Parameter> parameters;
  std::vector<Constant> constants;
};

// A ModelProto, or a bare GraphProto.
Result<GraphFile> ParseGraph(std::string_view bytes);

}  // namespace steptape::convert
