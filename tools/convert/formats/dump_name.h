#pragma once

#include <optional>
#include <string>
#include <vector>

#include "steptape/dtype.h"
#include "steptape/kinds.h"

namespace steptape::convert {

inline constexpr uint32_t kMostSlots = 1 << 16;

// What the name of a file in a dump says.
struct DumpName {
  enum class Form {
    kNpy,           // One tensor. MindSpore 1.3 and later.
    kRaw,           // One tensor without a header. MindSpore 1.2.
    kBinary,        // All of an op's, from an Ascend device.
    kStatistics,    // The same op's statistics, as CSV.
    kOverflowJson,  // An overflow record that MindSpore has converted.
  };
  Form form = Form::kNpy;
  std::string type = {};
  std::string op = {};  // With its scope dropped or flattened, but in 1.2.
  int32_t stream = kNoId;
  int64_t task = kNoId;
  int64_t time_us = 0;
  // The rest is for a file of one tensor.
  bool is_input = false;
  uint32_t slot = 0;
  std::string format = {};
  DType dtype = DType::kUnknown;    // The original one, which the file's may be wider than.
  std::vector<int64_t> shape = {};  // Of a raw one.

  bool is_overflow() const { return type == "Opdebug"; }
};
std::optional<DumpName> ParseDumpName(std::string_view file);

// As MindSpore 2.3 and Ascend devices write a name: with _ for each /, \, . and space.
std::string Flattened(std::string_view name);

}  // namespace steptape::convert
