#pragma once

#include "tools/convert/import/catalog.h"
#include "tools/convert/import/dumped_ops.h"

namespace steptape::convert {

// An op or a parameter of a dump, joined with what the catalog knows of it.
struct Planned {
  std::string name;
  Kind kind;
  DumpedOp dumped;            // Without tensors, for an op that ran and was not dumped.
  const Catalog::Item* item;  // May be null.

  // Null if the graph does not say.
  const std::vector<int64_t>* ShapeOfOutput(uint32_t slot) const;
  uint32_t OutputCount() const;
};

// One iteration of one rank.
struct StepPlan {
  std::vector<Planned> held;  // Parameters, state and constants.
  std::vector<Planned> ops;   // In execution order, after the batch.
  std::vector<OverflowReport> overflows;
  int64_t first_us = 0;
  int64_t last_us = 0;
  bool only_feeds = false;  // Nothing ran in it but the graphs that fetch data.
};

struct GraphFolder {
  std::string graph;
  DumpedFolder contents;
};
StepPlan PlanStep(std::vector<GraphFolder> folders, const std::vector<DumpedOp>& constants, const Catalog& catalog);

// Null if the graph does not say.
const std::vector<int64_t>* ShapeOf(const Catalog::Edge& edge);

}  // namespace steptape::convert
