#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace steptape {

// One of the ops that a compiler has fused into a kernel.
struct FusedOp {
  std::string_view type;
  std::string_view scope;
  std::string_view source;  // "file:line", or "" if it is not known.
  std::string_view source_text;
};

// Reads SourceLines::fused. The results point into it.
std::vector<FusedOp> FusedOps(std::string_view fused);
// The same list, without the code on each line.
std::string WithoutCode(std::string_view fused);

}  // namespace steptape
