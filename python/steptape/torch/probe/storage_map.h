#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <deque>
#include <utility>
#include <vector>

namespace steptape::probe {

// Notes on the storages of readable tensors. It keeps no tensor's memory alive. A Note has a clear(), and is used
// again.
template <typename Note>
class StorageMap {
 public:
  using Identity = c10::weak_intrusive_ptr<c10::StorageImpl>;

  // Null if there is none.
  Note* Find(const c10::TensorImpl& tensor) { return Find(tensor.unsafe_storage().unsafeGetStorageImpl()); }

  Note& Get(const c10::TensorImpl& tensor) {
    Note* note = Find(tensor);
    return note != nullptr ? *note : Add(tensor.unsafe_storage().getWeakStorageImpl());
  }

  Note& Get(const Identity& storage) {
    Note* note = Find(storage._unsafe_get_target());
    return note != nullptr ? *note : Add(storage);
  }

  // Visits the storages that are still there, with their notes.
  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (const auto& [address, slot] : by_address_) {
      if (!slot->identity.expired()) visit(slot->identity, slot->note);
    }
  }

  // Forgets the storages that have been freed, and those whose notes are `stale`.
  template <typename Stale>
  void DropIf(const Stale& stale) {
    for (Slot*& slot : recent_) {
      if (slot != nullptr) std::exchange(slot, nullptr)->recent = false;
    }
    for (Slot& slot : slots_) {
      const auto known = by_address_.find(slot.identity._unsafe_get_target());
      if (known == by_address_.end() || !(slot.identity.expired() || stale(slot.note))) continue;
      by_address_.erase(known);
      slot.identity.reset();
      unused_.push_back(&slot);
    }
  }

  // Drops the storages that were used lately and have been freed since. What is left of one is small, but it lies
  // between large blocks, and keeps malloc from joining them.
  void DropFreed() {
    for (Slot*& slot : recent_) {
      if (slot == nullptr || !slot->identity.expired()) continue;
      unused_.push_back(slot);
      by_address_.erase(slot->identity._unsafe_get_target());
      slot->identity.reset();
      std::exchange(slot, nullptr)->recent = false;
    }
  }

  void Clear() {
    for (const auto& [address, slot] : by_address_) {
      slot->identity.reset();
      slot->recent = false;
      unused_.push_back(slot);
    }
    by_address_.clear();
    recent_ = {};
  }

 private:
  struct Slot {
    // Keeps another storage from getting its address.
    Identity identity{c10::intrusive_ptr<c10::StorageImpl>()};
    Note note;
    bool recent = false;
  };

  Note* Find(const c10::StorageImpl* storage) {
    const auto found = by_address_.find(storage);
    if (found == by_address_.end()) return nullptr;
    Touch(*found->second);
    return &found->second->note;
  }

  Note& Add(Identity storage) {
    if (unused_.empty()) unused_.push_back(&slots_.emplace_back());
    Slot& slot = *unused_.back();
    by_address_.emplace(storage._unsafe_get_target(), &slot);
    unused_.pop_back();
    slot.identity = std::move(storage);
    slot.note.clear();
    Touch(slot);
    return slot.note;
  }

  void Touch(Slot& slot) {
    if (slot.recent) return;
    const auto hole = std::ranges::find(recent_, nullptr);
    Slot*& place = hole != recent_.end() ? *hole : recent_[next_recent_++ % recent_.size()];
    if (place != nullptr) place->recent = false;
    place = &slot;
    slot.recent = true;
  }

  ska::flat_hash_map<const c10::StorageImpl*, Slot*> by_address_;
  std::deque<Slot> slots_;
  std::vector<Slot*> unused_;
  std::array<Slot*, 16> recent_ = {};
  size_t next_recent_ = 0;
};

}  // namespace steptape::probe
