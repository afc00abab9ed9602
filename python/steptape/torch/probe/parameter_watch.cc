#include "parameter_watch.h"

#include <algorithm>

namespace steptape::probe {
namespace {

const c10::TensorImpl& ImplOfMember(const Member& member) {
  return *static_cast<const c10::TensorImpl*>(member.tensor);
}

bool CanBeWatched(const Member& member) {
  const c10::TensorImpl& tensor = ImplOfMember(member);
  return member.kind == STEPTAPE_PARAMETER && member.skipped == nullptr && WhyUnreadable(tensor) == nullptr &&
         tensor.numel() > 0;
}

}  // namespace

steptape_meaning MeaningOf(const Member& member) {
  steptape_meaning meaning = member.meaning;
  if (member.kind == STEPTAPE_PARAMETER && meaning.trainable == STEPTAPE_UNKNOWN)
    meaning.trainable = ImplOfMember(member).requires_grad() ? STEPTAPE_YES : STEPTAPE_NO;
  return meaning;
}

Watched::Watched(const Member& member, Name& parameter, State first_state)
    : name(&parameter),
      state(first_state),
      trainable(MeaningOf(member).trainable == STEPTAPE_YES),
      storage(ImplOfMember(member).unsafe_storage().getWeakStorageImpl()),
      extent(ExtentOf(ImplOfMember(member))),
      keys(ImplOfMember(member).key_set()),
      dtype(ImplOfMember(member).dtype()),
      sizes(ImplOfMember(member).sizes()),
      strides(ImplOfMember(member).strides()),
      placement(member.placing.placement != nullptr ? member.placing.placement : "") {
  if (const int64_t* whole = member.placing.whole_shape) whole_shape.assign(whole, whole + sizes.size());
}

bool Watched::HasMoved(const Member& member) const {
  if (!CanBeWatched(member)) return false;
  const c10::TensorImpl& tensor = ImplOfMember(member);
  return tensor.unsafe_storage().unsafeGetStorageImpl() != storage._unsafe_get_target() || ExtentOf(tensor) != extent;
}

at::Tensor Watched::Revive() const {
  c10::intrusive_ptr<c10::StorageImpl> memory = storage.lock();
  if (!memory || std::cmp_less(memory->nbytes(), extent.end)) return {};
  auto tensor = c10::make_intrusive<c10::TensorImpl>(c10::Storage(std::move(memory)), keys, dtype);
  tensor->set_sizes_and_strides(sizes, strides, extent.begin / static_cast<int64_t>(dtype.itemsize()));
  return at::Tensor(std::move(tensor));
}

void ParameterWatch::Begin(std::span<const Member> members, Watch how, Names& names) {
  using enum Watched::State;
  std::vector<Watched> earlier = std::exchange(all_, {});
  by_storage_.clear();
  all_.reserve(members.size());
  awaits_update = how == Watch::kForUpdate;
  for (const Member& member : members) {
    if (!CanBeWatched(member)) continue;
    Name& name = names.Get(member.name, member.scope);
    const bool was_updated = !awaits_update && member.meaning.optimizer > 0;
    const bool awaits_copy = member.has_master && how == Watch::kAfterOptimizer;
    Watched& watched = all_.emplace_back(member, name, !was_updated ? kOpen : awaits_copy ? kAwaitsCopy : kUpdated);
    if (name.watched < earlier.size() && earlier[name.watched].name == &name && !was_updated) {
      watched.writer = std::move(earlier[name.watched].writer);
      watched.writer_source = earlier[name.watched].writer_source;
    }
    name.watched = all_.size() - 1;
  }
}

void ParameterWatch::FindIn(const c10::TensorImpl& tensor, std::vector<Name*>& found) {
  for (size_t i = by_storage_.size(); i < all_.size(); ++i)
    by_storage_.emplace(all_[i].storage._unsafe_get_target(), i);
  const auto [first, end] = by_storage_.equal_range(tensor.unsafe_storage().unsafeGetStorageImpl());
  for (auto sharing = first; sharing != end; ++sharing) {
    const Watched& watched = all_[sharing->second];
    if (watched.extent.Overlaps(ExtentOf(tensor))) found.push_back(watched.name);
  }
}

void ParameterWatch::Follow(const Member& member, Watched& watched) {
  watched = Watched(member, *watched.name, Watched::State::kRead);
  by_storage_.clear();
}

void ParameterWatch::Clear() {
  all_.clear();
  by_storage_.clear();
  awaits_update = false;
}

}  // namespace steptape::probe
