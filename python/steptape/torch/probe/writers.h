#pragma once

#include <c10/core/TensorImpl.h>

#include <array>
#include <vector>

#include "names.h"

namespace steptape::probe {

// One recorded tensor.
struct Producer {
  Name* name = nullptr;
  const char* source = "";
  int32_t call = -1;
  uint32_t slot = 0;
  int32_t phase = 0;
  // Its row in the step, if that holds its elements in the order that they have in memory.
  int32_t row = -1;

  bool operator==(const Producer& other) const {
    return name == other.name && call == other.call && slot == other.slot;
  }
};
using Producers = c10::SmallVector<Producer, 4>;

// Knows which recorded tensors last wrote each stretch of memory, so that edges see through views and in-place writes.
// It keeps no tensor's memory alive. All tensors must be readable.
class Writers {
 public:
  enum class Contents { kWritten, kUninitialised, kUnknown };

  // Adds the producers of `tensor` that `found` lacks, newest first.
  Contents Find(const c10::TensorImpl& tensor, Producers& found);
  // The row that holds just the elements of `tensor`, in their order, or -1.
  int32_t RowOf(const c10::TensorImpl& tensor) const;
  // A producer without a name marks it as uninitialised.
  void Note(const c10::TensorImpl& tensor, const Producer& producer);
  // Drops the storages that were used lately and have been freed since. What is left of one is small, but it lies
  // between large blocks, and keeps malloc from joining them.
  void DropFreed();
  void Clear();

 private:
  // From the first byte of a tensor to its last. A dense one has no holes.
  struct Extent {
    int64_t begin;
    int64_t end;
    bool dense;

    bool Overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
    bool Covers(const Extent& other) const {
      return dense ? begin <= other.begin && other.end <= end : begin == other.begin && end == other.end;
    }
  };
  struct Write {
    Extent extent;
    Producer producer;
  };
  struct Storage {
    // Keeps another storage from getting its address.
    c10::weak_intrusive_ptr<c10::StorageImpl> identity{c10::intrusive_ptr<c10::StorageImpl>()};
    c10::SmallVector<Write, 2> writes;
    bool recent = false;
  };
  static Extent ExtentOf(const c10::TensorImpl& tensor);
  void Touch(Storage& storage);

  ska::flat_hash_map<const c10::StorageImpl*, Storage*> by_address_;
  std::deque<Storage> storages_;
  std::vector<Storage*> unused_;
  std::array<Storage*, 16> recent_ = {};
  size_t next_recent_ = 0;
};

}  // namespace steptape::probe
