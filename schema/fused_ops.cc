#include "schema/fused_ops.h"

#include <fmt/format.h>

#include "core/text.h"

namespace steptape {

std::vector<FusedOp> FusedOps(std::string_view fused) {
  std::vector<FusedOp> ops;
  for (const std::string_view line : Split(fused, "\n")) {
    if (line.empty()) continue;
    std::vector<std::string_view> fields = Split(line, "\t");
    fields.resize(4);
    ops.push_back({fields[0], fields[1], fields[2], fields[3]});
  }
  return ops;
}

std::string WithoutCode(std::string_view fused) {
  std::string text;
  for (const FusedOp& op : FusedOps(fused)) text += fmt::format("{}\t{}\t{}\t\n", op.type, op.scope, op.source);
  return text;
}

}  // namespace steptape
