#include "writers.h"

#include <algorithm>
#include <utility>

#include "tensors.h"

namespace steptape::probe {
namespace {

// Bounds for a buffer that is written in very many pieces. Beyond them its oldest writers get no edge.
constexpr size_t kMostWritesPerStorage = 4096;
constexpr size_t kMostProducersPerTensor = 64;

bool IsPlain(const c10::TensorImpl& tensor) { return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(); }

}  // namespace

Writers::Extent Writers::ExtentOf(const c10::TensorImpl& tensor) {
  const auto width = static_cast<int64_t>(tensor.itemsize());
  return {tensor.storage_offset() * width, EndOf(tensor) * width, tensor.is_non_overlapping_and_dense()};
}

void Writers::Touch(Storage& storage) {
  if (storage.recent) return;
  const auto hole = std::ranges::find(recent_, nullptr);
  Storage*& place = hole != recent_.end() ? *hole : recent_[next_recent_++ % recent_.size()];
  if (place != nullptr) place->recent = false;
  place = &storage;
  storage.recent = true;
}

Writers::Contents Writers::Find(const c10::TensorImpl& tensor, Producers& found) {
  const auto entry = by_address_.find(tensor.unsafe_storage().unsafeGetStorageImpl());
  if (entry == by_address_.end()) return Contents::kUnknown;
  Touch(*entry->second);
  const Extent wanted = ExtentOf(tensor);
  const auto& writes = entry->second->writes;
  size_t producers = 0;
  bool uninitialised = false;
  for (auto write = writes.rbegin(); write != writes.rend() && producers < kMostProducersPerTensor; ++write) {
    if (!write->extent.Overlaps(wanted)) continue;
    if (write->producer.name == nullptr) {
      uninitialised = true;
    } else {
      ++producers;
      if (std::ranges::find(found, write->producer) == found.end()) found.push_back(write->producer);
    }
    if (write->extent.Covers(wanted)) break;
  }
  return producers > 0 ? Contents::kWritten : uninitialised ? Contents::kUninitialised : Contents::kUnknown;
}

int32_t Writers::RowOf(const c10::TensorImpl& tensor) const {
  const auto entry = by_address_.find(tensor.unsafe_storage().unsafeGetStorageImpl());
  if (entry == by_address_.end() || !IsPlain(tensor)) return -1;
  const Write& last = entry->second->writes.back();
  const Extent extent = ExtentOf(tensor);
  return last.extent.begin == extent.begin && last.extent.end == extent.end ? last.producer.row : -1;
}

void Writers::Note(const c10::TensorImpl& tensor, const Producer& producer) {
  if (tensor.numel() == 0) return;
  const c10::Storage& memory = tensor.unsafe_storage();
  auto entry = by_address_.find(memory.unsafeGetStorageImpl());
  if (entry == by_address_.end()) {
    if (unused_.empty()) unused_.push_back(&storages_.emplace_back());
    entry = by_address_.emplace(memory.unsafeGetStorageImpl(), unused_.back()).first;
    unused_.pop_back();
    entry->second->identity = memory.getWeakStorageImpl();
    entry->second->writes.clear();
  }
  Touch(*entry->second);
  auto& writes = entry->second->writes;
  const Extent extent = ExtentOf(tensor);
  const auto replaced = [&](const Write& old) { return extent.dense && extent.Covers(old.extent); };
  writes.erase(std::remove_if(writes.begin(), writes.end(), replaced), writes.end());
  if (writes.size() == kMostWritesPerStorage) writes.erase(writes.begin());
  writes.push_back({extent, producer});
  if (!IsPlain(tensor)) writes.back().producer.row = -1;
}

void Writers::DropFreed() {
  for (Storage*& storage : recent_) {
    if (storage == nullptr || !storage->identity.expired()) continue;
    unused_.push_back(storage);
    by_address_.erase(storage->identity._unsafe_get_target());
    storage->identity.reset();
    std::exchange(storage, nullptr)->recent = false;
  }
}

void Writers::Clear() {
  for (const auto& [address, storage] : by_address_) {
    storage->identity.reset();
    storage->recent = false;
    unused_.push_back(storage);
  }
  by_address_.clear();
  recent_ = {};
}

}  // namespace steptape::probe
