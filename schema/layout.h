#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "schema/model.h"
#include "steptape/result.h"

namespace steptape {

// One run of a node within a step.
struct Entry {
  const Node* node;
  const std::string* graph;
  uint32_t position;       // In Layout::all().
  uint32_t first_row;      // Of its outputs, in the step's table of tensors.
  uint32_t call;           // How many entries of this name came before it.
  uint32_t call_in_graph;  // The same, counting only its own graph.
};

// A step's programs, merged into execution order. Steps that run the same ops in the same order share one.
class Layout {
 public:
  // `order` is as in a commit. `scalars` names the logged scalars, which become entries of their own.
  static Result<std::shared_ptr<const Layout>> Make(std::vector<std::shared_ptr<const Program>> programs,
                                                    std::vector<uint32_t> order, std::vector<std::string> scalars);
  bool IsMadeOf(const std::vector<std::shared_ptr<const Program>>& programs, const std::vector<uint32_t>& order,
                const std::vector<std::string>& scalars) const;

  const std::vector<std::shared_ptr<const Program>>& programs() const { return programs_; }
  const std::vector<uint32_t>& order() const { return order_; }

  // What ran, in order; then the logged scalars; then the held tensors.
  std::span<const Entry> entries() const { return all().first(listed_count_); }
  // Those, and then the ones that are not listed.
  std::span<const Entry> all() const { return entries_; }
  std::span<const Entry> ops() const { return entries().first(op_count_); }
  std::span<const Entry> held() const { return entries().subspan(op_count_); }
  // The rows of the stored summaries. Those of the logged scalars follow them.
  uint32_t stored_rows() const { return rows_ - scalars_.size(); }
  uint32_t rows() const { return rows_; }

  // The entries with this name, by call.
  std::span<const Entry* const> Calls(std::string_view name) const;
  // The same for NAME or NAME:SLOT. It does not check that they have that slot.
  std::pair<std::span<const Entry* const>, uint32_t> CallsAndSlot(std::string_view tensor) const;
  // The entries that have this parameter as their owner, in order.
  std::span<const Entry* const> OwnedBy(std::string_view parameter) const;
  // The last of those with this role, or null.
  const Entry* LastOwned(std::string_view parameter, TensorRole role) const;
  // Of a gradient's calls, the last that came before its optimizer's last update, and else the last. A later backward
  // pass may add to it in vain, as a generator's does to its critic's. It passes over what the loop has made of the
  // total in place, as by clipping.
  const Entry& TotalOf(const Entry& gradient) const;
  // The call of this entry's name that a reader gets by default: that total, or else the first in the training pass.
  const Entry& UsualCallOf(const Entry& entry) const;
  // The last update by the parameter's optimizer, or by any if that is not known. Null if the step has none.
  const Entry* LastUpdateOf(const Entry& parameter) const;
  std::span<const Entry* const> updates() const { return updates_; }
  // The parameter that owns the entry, if the step has it.
  const Entry* OwnerOf(const Entry& entry) const;
  // What a held tensor was when the next step began: its last later write, or else the entry itself.
  const Entry& EndOf(const Entry& held) const;
  // The entry that an edge of `user` points to, or null if the step has none.
  const Entry* Resolve(const Edge& edge, const Entry& user) const;
  // "file:line", which for a backward op without one is its forward op's.
  const std::string& SourceOf(const Entry& entry) const { return NodeWithSourceOf(entry).source; }
  const SourceLines& LinesOf(const Entry& entry) const { return NodeWithSourceOf(entry).lines; }
  Place PlaceOf(const Entry& entry, uint32_t slot, int64_t step, const SegmentId& segment) const;

 private:
  void Append(const Entry& entry);
  const Node& NodeWithSourceOf(const Entry& entry) const;

  std::vector<std::shared_ptr<const Program>> programs_;
  std::vector<uint32_t> order_;
  std::vector<std::string> scalars_;
  Program scalar_program_;
  std::vector<Entry> entries_;
  std::vector<const Entry*> updates_;
  size_t op_count_ = 0;
  size_t listed_count_ = 0;
  uint32_t rows_ = 0;
  std::unordered_map<std::string_view, std::vector<const Entry*>, Hasher> calls_, owned_;
};

// The device's reports of overflows, resolved through the stream and task ids of the ops.
struct Overflows {
  std::vector<uint32_t> positions;  // Of the ops that they name, ascending.
  std::vector<Event> unmatched;
};
Overflows ResolveOverflows(const Layout& layout, const std::vector<Event>& events);
// What stands for the op of an unmatched one.
std::string UnrecordedOpName(const Event& report);

}  // namespace steptape
