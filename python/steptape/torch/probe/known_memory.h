#pragma once

#include <optional>

#include "probe.h"
#include "storage_map.h"
#include "tensors.h"

namespace steptape::probe {

// Describes tensors as a recipe's views, and knows which memory the recipe so far accounts for.
//
// Code can write to a tensor without an op, through NumPy or a pointer. So each stretch that is accounted for has a
// seal, its fingerprint, which is checked before the stretch is relied on:
// - when it is first read, as a kernel may have filled it since it was made;
// - when code that is not torch's own has run since the last check;
// - every time, if its storage is shared with NumPy or the like.
// All tensors must be readable.
class KnownMemory {
 public:
  using Seal = std::optional<uint64_t>;
  KnownMemory(const Host& host, Summarizers summarizers) : host_(host), summarizers_(summarizers) {}

  uint32_t ViewNumber(const c10::TensorImpl& tensor, uint32_t device);
  const std::vector<recipe::View>& views() const { return views_; }
  const std::vector<int64_t>& dimensions() const { return dimensions_; }

  bool IsOnHost(const c10::TensorImpl& tensor) const { return SummarizerOf(tensor, summarizers_) == 0; }
  // Nothing on a device, where that would take a wait.
  Seal FingerprintOf(const c10::TensorImpl& tensor) const;
  static bool IsShared(const c10::TensorImpl& tensor) { return !tensor.unsafe_storage().resizable(); }

  // Forgets what it has of `tensor` that is in doubt and fails its check. True if a seal was found broken.
  bool Inspect(const c10::TensorImpl& tensor, bool check_unread);
  // The same, given the fingerprint that it has now.
  void Inspect(const c10::TensorImpl& tensor, uint32_t view, Seal now);
  bool Covers(const c10::TensorImpl& tensor);
  bool HasAnyOf(const c10::TensorImpl& tensor);
  // Whether its storage holds what it did when it was first noted.
  bool IsUntouched(const c10::TensorImpl& tensor);

  // `trusted` spares it the check of its first read.
  void Note(const c10::TensorImpl& tensor, uint32_t view, Seal seal, bool trusted = false);
  void NoteWritten(const c10::TensorImpl& tensor, uint32_t view, Seal seal);
  // Seals it if it was the last write to its storage, and has no seal.
  void SealLastWrite(const c10::TensorImpl& tensor, uint32_t view);
  void Forget(const c10::TensorImpl& tensor);
  // For what a compiled graph saves for its backward pass. A rerun has it up to rounding, which serves only that pass.
  void NoteEstimated(const c10::TensorImpl& tensor);
  bool IsEstimated(const c10::TensorImpl& tensor);
  // The ops that follow are part of this call of a composite op, or for 0 of none. No other code runs between its
  // parts.
  void SetComposite(uint64_t call) { composite_ = call; }
  void Distrust() { ++epoch_; }

  void DropFreed() { storages_.DropFreed(); }
  void Clear();

 private:
  struct Region {
    Extent extent;
    uint32_t view;
    Seal seal;  // None once part of it is overwritten.
    uint32_t epoch;
    uint64_t composite;
    bool plain;
    bool read;
  };
  struct Storage {
    std::optional<uint32_t> number;
    int64_t skew = 0;  // Of its address, from the alignment.
    c10::SmallVector<uint32_t, 4> views;
    c10::SmallVector<Region, 1> regions;  // Oldest first.
    bool written = false;
    bool estimated = false;
    void clear() { *this = {}; }
  };
  bool Describes(const recipe::View& view, const c10::TensorImpl& tensor) const;
  bool SealHolds(const Region& region, const c10::Storage& memory) const;

  const Host& host_;
  const Summarizers summarizers_;
  StorageMap<Storage> storages_;
  std::vector<recipe::View> views_;
  std::vector<int64_t> dimensions_;
  uint32_t storage_count_ = 0;
  uint32_t epoch_ = 0;
  uint64_t composite_ = 0;
};

}  // namespace steptape::probe
