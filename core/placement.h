#pragma once

#include <string>
#include <vector>

#include "core/rank_list.h"
#include "steptape/tensor_view.h"

namespace steptape {

enum class Reduction : uint8_t { kSum, kMean, kMin, kMax, kProduct, kAnd, kOr, kXor };

struct MeshAxis {
  enum class Role : uint8_t {
    kBroadcast,  // Its ranks have copies.
    kSplit,      // They have slices along `dimension`.
    kFlat,       // It is flattened, and lies at `start` in a buffer of which each rank has `piece` elements.
    kPartial,    // They have operands of `reduction`.
    kForeign,    // A scheme that is known only by `name`. It cannot be joined.
  };
  uint32_t size = 1;
  Role role = Role::kBroadcast;
  uint32_t dimension = 0;
  Reduction reduction = Reduction::kSum;
  std::string name = {};
  int64_t start = 0;
  int64_t piece = 0;
};

// Where a part lies in its whole tensor. Under a flat axis, the whole has all its elements in its last dimension.
struct Box {
  std::vector<int64_t> whole_shape;
  std::vector<int64_t> offset;
  std::vector<int64_t> shape;
};

// How a tensor is spread over a mesh of ranks. docs/ranks.md defines the text, as in "sbp=S(0),B mesh=2x2 ranks=0-3".
class Placement {
 public:
  static constexpr size_t kMaxTextBytes = 64 << 10;
  static Result<Placement> Parse(std::string_view text);

  // The same for placements that say the same.
  const std::string& text() const { return text_; }
  const std::vector<MeshAxis>& axes() const { return axes_; }
  // The mesh in row-major order. An index is a position in it.
  const RankList& ranks() const { return ranks_; }
  // Each rank's device, if the text names them.
  const std::vector<uint32_t>& devices() const { return devices_; }
  // Whether uneven splits are cut as OneFlow does, and not as DTensor.
  bool balanced() const { return balanced_; }

  // Whether an axis of more than one rank has this role.
  bool Has(MeshAxis::Role role) const;
  bool has_slices() const { return Has(MeshAxis::Role::kSplit) || Has(MeshAxis::Role::kFlat); }
  // Whether no rank has the whole tensor.
  bool is_cut() const { return part_count() > 1; }
  // Replicas hold the same part. Parts are numbered from 0.
  uint32_t part_count() const;
  uint32_t PartAt(uint32_t index) const;
  // Fails if the shape cannot be cut in this way, or an axis is foreign.
  Result<Box> BoxAt(uint32_t index, Span<int64_t> whole_shape) const;
  // Also fails unless the rank is in the mesh, and `shape` is that of its part.
  Result<Box> Fit(uint32_t rank, Span<int64_t> shape, Span<int64_t> whole_shape) const;

 private:
  Status ParseDevices(std::string_view names, std::string_view per_node);
  Status ParseMesh(std::string_view text);

  std::string text_;
  std::vector<MeshAxis> axes_;
  RankList ranks_;
  std::vector<uint32_t> devices_;
  bool balanced_ = false;
};

// "S(0)", "B", "P(max)" or "X(name)".
std::string Format(const MeshAxis& axis);

}  // namespace steptape
