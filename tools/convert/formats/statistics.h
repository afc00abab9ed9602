#pragma once

#include "steptape/summary.h"
#include "tools/convert/formats/array.h"
#include "tools/convert/formats/dump_name.h"

namespace steptape::convert {

// What a dump states of a tensor whose values it does not have.
struct StatedTensor {
  DumpName name;  // In the file of one op, it has only the slot.
  Summary summary;
  std::string skipped;  // Why that is no summary, if it is none.
};

struct Statistics {
  std::vector<StatedTensor> tensors;
  Status damage;  // That of the first row that was left out.
};

// MindSpore's statistic.csv, or the file that an Ascend device writes for one op. Before 2.4, MindSpore's mean of more
// than 10,000 elements is that of a part of them, so it is left out unless `trust_means`.
Result<Statistics> ParseStatistics(std::string_view contents, bool trust_means);

}  // namespace steptape::convert
