#pragma once

#include <algorithm>

#include "names.h"
#include "storage_map.h"
#include "tensors.h"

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

  // Whether its entry has been taken back.
  bool IsGone(const Names& names) const { return name != nullptr && call >= names.CallsOf(*name); }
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
  struct Write {
    Extent extent;
    Producer producer;
  };
  using Storages = StorageMap<c10::SmallVector<Write, 2>>;

  // Adds the producers of `tensor` that `found` lacks, newest first.
  Contents Find(const c10::TensorImpl& tensor, Producers& found);
  // The row that holds just the elements of `tensor`, in their order, or -1.
  int32_t RowOf(const c10::TensorImpl& tensor);
  // A producer without a name marks it as uninitialised.
  void Note(const c10::TensorImpl& tensor, const Producer& producer);
  void Note(const Storages::Identity& storage, const Write& write) { Append(write, storages_.Get(storage)); }
  // Something that is no op has written to its storage.
  void Forget(const c10::TensorImpl& tensor) { storages_.Get(tensor).clear(); }
  const Storages& storages() const { return storages_; }
  void DropFreed() { storages_.DropFreed(); }
  // After entries have been taken back, what they wrote counts as written by no recorded op.
  void ForgetGone(const Names& names) {
    storages_.DropIf([&](const auto& writes) {
      return std::ranges::any_of(writes, [&](const Write& write) { return write.producer.IsGone(names); });
    });
  }
  void Clear() { storages_.Clear(); }

 private:
  static void Append(const Write& write, c10::SmallVector<Write, 2>& writes);

  Storages storages_;
};

}  // namespace steptape::probe
