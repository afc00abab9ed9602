#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "recorder/node_table.h"
#include "schema/model.h"

// What recording threads hand to the writer thread.
namespace steptape {

struct CapturedNode {
  const KnownNode* known;
  int64_t task;
  int32_t stream;
  uint32_t first_row;
};

// A step in the order that it was recorded.
struct CapturedStep {
  int64_t number = kInitialStep;
  StepFacts facts;
  std::shared_ptr<NodeTable> table;  // Owns what `nodes` point to.
  std::vector<CapturedNode> nodes;
  TensorTable tensors;
  std::vector<uint32_t> kept_rows;  // Those whose every block is ahead of this step in the queue.
  std::vector<Event> events;
  // Of the steps up to `newest_step`, only these can still follow. Blocks of the others will never be claimed.
  std::vector<int64_t> other_open_steps;
  int64_t newest_step = kInitialStep;
};

// The next block of one tensor's values.
struct CapturedBlock {
  int64_t step;
  uint32_t row;
  uint32_t item_width;
  uint32_t size;
  std::unique_ptr<uint8_t[]> bytes;
};

// An event that came after its step had ended.
struct LateEvent {
  int64_t step;
  Event event;
};

using Job = std::variant<std::unique_ptr<CapturedStep>, CapturedBlock, LateEvent>;

}  // namespace steptape
