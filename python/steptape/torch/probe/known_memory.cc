#include "known_memory.h"

#include <span>

namespace steptape::probe {
namespace {

// Bounds for a buffer that is used in very many pieces. Beyond them a view is stored twice, or a stretch is loaded.
constexpr size_t kMostViewsCompared = 8;
constexpr size_t kMostRegions = 512;
// Checking a shared region for every small read of it would take longer than loading those.
constexpr int64_t kLargestCheckOverRead = 8;

uint8_t SignsOf(const c10::TensorImpl& tensor) {
  return (tensor.is_conj() ? recipe::View::kConjugated : 0) | (tensor.is_neg() ? recipe::View::kNegated : 0);
}

int64_t OffsetOf(const c10::TensorImpl& tensor) {
  return tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
}

}  // namespace

bool KnownMemory::Describes(const recipe::View& view, const c10::TensorImpl& tensor) const {
  const int64_t* shape = dimensions_.data() + view.first_dimension;
  return view.dtype == DTypeOf(tensor) && view.signs == SignsOf(tensor) && tensor.sizes().equals({shape, view.rank}) &&
         tensor.strides().equals({shape + view.rank, view.rank});
}

uint32_t KnownMemory::ViewNumber(const c10::TensorImpl& tensor, uint32_t device) {
  Storage of_nothing;
  Storage& storage = tensor.numel() == 0 ? of_nothing : storages_.Get(tensor);
  const auto width = static_cast<int64_t>(tensor.itemsize());
  if (!storage.number) {
    storage.number = storage_count_++;
    const auto skew =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.unsafe_storage().data()) % recipe::kAlignment);
    storage.skew = skew - skew % width;
  }
  const int64_t offset = tensor.numel() == 0 ? 0 : storage.skew + OffsetOf(tensor);
  for (const uint32_t known : storage.views) {
    if (views_[known].offset == offset && Describes(views_[known], tensor)) return known;
  }
  views_.push_back({offset, *storage.number, device, static_cast<uint32_t>(dimensions_.size()),
                    static_cast<uint8_t>(DTypeOf(tensor)), static_cast<uint8_t>(tensor.dim()), SignsOf(tensor)});
  dimensions_.insert(dimensions_.end(), tensor.sizes().begin(), tensor.sizes().end());
  dimensions_.insert(dimensions_.end(), tensor.strides().begin(), tensor.strides().end());
  if (storage.views.size() == kMostViewsCompared) storage.views.erase(storage.views.begin() + 1);
  storage.views.push_back(views_.size() - 1);
  return views_.size() - 1;
}

KnownMemory::Seal KnownMemory::FingerprintOf(const c10::TensorImpl& tensor) const {
  if (!IsOnHost(tensor)) return std::nullopt;
  steptape_tensor view = ViewOf(tensor);
  const Bytes resolved = view.data != nullptr && SignsOf(tensor) != 0 ? WithSignsResolved(tensor) : Bytes();
  if (!resolved.empty()) view.data = resolved.data();
  return host_.fingerprint(&view);
}

bool KnownMemory::SealHolds(const Region& region, const c10::Storage& memory) const {
  if (memory.data() == nullptr || std::cmp_greater(region.extent.end, memory.nbytes())) return false;
  const recipe::View& view = views_[region.view];
  steptape_tensor tensor = {};
  tensor.data = static_cast<const uint8_t*>(memory.data()) + region.extent.begin;
  tensor.dtype = view.dtype;
  tensor.ndim = view.rank;
  tensor.shape = dimensions_.data() + view.first_dimension;
  tensor.strides = region.plain ? nullptr : tensor.shape + view.rank;
  return host_.fingerprint(&tensor) == region.seal;
}

bool KnownMemory::Inspect(const c10::TensorImpl& tensor, bool check_unread) {
  Storage* storage = IsOnHost(tensor) && tensor.numel() > 0 ? storages_.Find(tensor) : nullptr;
  if (storage == nullptr) return false;
  const bool shared = IsShared(tensor);
  const Extent wanted = ExtentOf(tensor);
  auto& regions = storage->regions;
  for (size_t i = regions.size(); i-- > 0;) {
    Region& region = regions[i];
    if (!region.extent.Overlaps(wanted)) continue;
    const bool unseen = composite_ != 0 && region.composite == composite_;
    if (shared || region.epoch != epoch_ || (check_unread && !region.read && region.seal && !unseen)) {
      if (!region.seal || (shared && region.extent.size() / kLargestCheckOverRead > wanted.size())) {
        regions.erase(regions.begin() + i);
        continue;
      }
      if (!SealHolds(region, tensor.unsafe_storage())) {
        Forget(tensor);
        return true;
      }
      region.epoch = epoch_;
      region.read = true;
    }
    if (region.extent.dense && region.extent.Spans(wanted)) break;
  }
  return false;
}

void KnownMemory::Inspect(const c10::TensorImpl& tensor, uint32_t view, Seal now) {
  Storage* storage = tensor.numel() > 0 ? storages_.Find(tensor) : nullptr;
  if (storage == nullptr || storage->regions.empty()) return;
  const Region& last = storage->regions.back();
  const bool same_order = last.view == view || (last.plain && IsPlain(tensor) && last.extent == ExtentOf(tensor) &&
                                                views_[last.view].dtype == views_[view].dtype);
  if (!now || !last.seal || !same_order) {
    Inspect(tensor, /*check_unread=*/true);
  } else if (now != last.seal) {
    Forget(tensor);
  }
}

bool KnownMemory::Covers(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0) return true;
  const Storage* storage = storages_.Find(tensor);
  if (storage == nullptr) return false;
  const Extent wanted = ExtentOf(tensor);
  c10::SmallVector<std::pair<int64_t, int64_t>, 4> pieces;
  for (const Region& region : storage->regions) {
    if (region.extent.dense ? region.extent.Spans(wanted)
                            : region.extent == wanted && Describes(views_[region.view], tensor)) {
      return true;
    }
    if (region.extent.dense && region.extent.Overlaps(wanted))
      pieces.emplace_back(region.extent.begin, region.extent.end);
  }
  std::ranges::sort(pieces);
  int64_t reached = wanted.begin;
  for (const auto& [begin, end] : pieces) {
    if (begin <= reached) reached = std::max(reached, end);
  }
  return reached >= wanted.end;
}

bool KnownMemory::HasAnyOf(const c10::TensorImpl& tensor) {
  const Storage* storage = tensor.numel() > 0 ? storages_.Find(tensor) : nullptr;
  return storage != nullptr && !storage->regions.empty();
}

bool KnownMemory::IsUntouched(const c10::TensorImpl& tensor) {
  const Storage* storage = storages_.Find(tensor);
  return storage != nullptr && !storage->written;
}

void KnownMemory::Note(const c10::TensorImpl& tensor, uint32_t view, Seal seal, bool trusted) {
  if (tensor.numel() == 0) return;
  auto& regions = storages_.Get(tensor).regions;
  if (regions.size() == kMostRegions) regions.erase(regions.begin());
  // A fingerprint is of the elements, and the memory of these views holds others.
  regions.push_back(
      {ExtentOf(tensor), view, SignsOf(tensor) == 0 ? seal : Seal(), epoch_, composite_, IsPlain(tensor), trusted});
}

void KnownMemory::NoteWritten(const c10::TensorImpl& tensor, uint32_t view, Seal seal) {
  if (tensor.numel() == 0) return;
  Storage& storage = storages_.Get(tensor);
  storage.written = true;
  const Extent extent = ExtentOf(tensor);
  const auto replaced = [&](const Region& old) {
    return old.view == view || (extent.dense && extent.Spans(old.extent));
  };
  auto& regions = storage.regions;
  regions.erase(std::remove_if(regions.begin(), regions.end(), replaced), regions.end());
  for (Region& region : regions) {
    if (region.extent.Overlaps(extent)) region.seal.reset();
  }
  Note(tensor, view, seal);
}

void KnownMemory::SealLastWrite(const c10::TensorImpl& tensor, uint32_t view) {
  Storage* storage = storages_.Find(tensor);
  if (storage == nullptr || storage->regions.empty()) return;
  Region& last = storage->regions.back();
  if (last.view == view && !last.seal && last.epoch == epoch_ && SignsOf(tensor) == 0)
    last.seal = FingerprintOf(tensor);
}

void KnownMemory::Forget(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0) return;
  Storage& storage = storages_.Get(tensor);
  storage.regions.clear();
  storage.written = true;
}

void KnownMemory::NoteEstimated(const c10::TensorImpl& tensor) {
  if (!Covers(tensor)) storages_.Get(tensor).estimated = true;
}

bool KnownMemory::IsEstimated(const c10::TensorImpl& tensor) {
  const Storage* storage = tensor.numel() > 0 ? storages_.Find(tensor) : nullptr;
  return storage != nullptr && storage->estimated;
}

void KnownMemory::Clear() {
  storages_.Clear();
  views_.clear();
  dimensions_.clear();
  storage_count_ = 0;
}

}  // namespace steptape::probe
