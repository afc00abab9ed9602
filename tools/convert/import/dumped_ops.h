#pragma once

#include <map>

#include "tools/convert/formats/ascend.h"
#include "tools/convert/formats/statistics.h"
#include "tools/convert/import/survey.h"

namespace steptape::convert {

// One tensor of a dump, before it is read.
struct DumpedTensor {
  Path file;
  DumpName name;                            // For a binary file, with the slot filled in.
  std::optional<StatedTensor> stated = {};  // If the dump has only its statistics.
};

// One run of an op, or one value of a parameter.
struct DumpedOp {
  std::string type;
  std::string name;        // As its files have it,
  std::string exact_name;  // and with its scope, if they have that too.
  std::string graph;
  int32_t stream = kNoId;
  int64_t task = kNoId;
  int64_t time_us = 0;
  uint32_t call = 0;
  std::map<uint32_t, DumpedTensor> inputs = {};
  std::map<uint32_t, DumpedTensor> outputs = {};
  std::string damage = {};  // Why it is not known which tensors it has.

  bool is_parameter() const { return type == "Parameter"; }
  bool writes_first_input() const {
    return type.starts_with("Assign") || type.starts_with("Scatter") || type.starts_with("Inplace");
  }
};

struct DumpedFolder {
  std::vector<DumpedOp> ops;  // By time.
  std::vector<OverflowReport> overflows;
  int64_t first_us = 0;
  int64_t last_us = 0;
};

// Reads names, headers and statistics, but no tensor.
DumpedFolder ListOps(const DumpFolder& folder, bool trust_means, ImportJob& job);

// In host layout, if `host_shape` or its file allows that. A tensor that cannot be read comes back as skipped.
Array ReadTensor(const DumpedTensor& tensor, const std::vector<int64_t>* host_shape, ImportJob& job);

}  // namespace steptape::convert
