#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <span>
#include <string>
#include <vector>

#include "names.h"
#include "probe.h"
#include "tensors.h"

namespace steptape::probe {

// A parameter, and where it lay when it was last seen. It keeps no memory alive.
struct Watched {
  enum class State {
    kOpen,        // Whatever writes to it before it is read is its update.
    kAwaitsCopy,  // The next write is the copy from its master weight.
    kUpdated,     // It must be read before anything else writes to it.
    kRead,
  };

  Watched(const Member& member, Name& parameter, State first_state);
  // Whether the script has given the parameter other memory, as `p.data = other` does.
  bool HasMoved(const Member& member) const;
  // A tensor over that memory, or an undefined one if it has been freed. Make and drop it outside a tape's lock.
  at::Tensor Revive() const;
  Placing placing() const {
    return {placement.empty() ? nullptr : placement.c_str(), whole_shape.empty() ? nullptr : whole_shape.data()};
  }

  Name* name;
  State state;
  bool trainable;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  Extent extent;
  c10::DispatchKeySet keys;
  caffe2::TypeMeta dtype;
  c10::SmallVector<int64_t, 4> sizes, strides, whole_shape;
  std::string placement;
  uint32_t later_writes = 0;
  // The last op that wrote to it and has no entry for that: as part of its update, or after too many later writes.
  std::string writer;
  const char* writer_source = "";  // Its line, or that of the last assignment to `p.data`.
};

// Knows which parameters an op's write touches, and how far each has got. See Probe::watch.
class ParameterWatch {
 public:
  void Begin(std::span<const Member> members, Watch how, Names& names);
  bool is_on() const { return !all_.empty(); }
  // Whether the next write to a trainable parameter begins an update by hand.
  bool awaits_update = false;

  // Null if it is not watched.
  Watched* Find(const Name& name) {
    return name.watched < all_.size() && all_[name.watched].name == &name ? &all_[name.watched] : nullptr;
  }
  // Adds those that share memory with the tensor, which must be readable.
  void FindIn(const c10::TensorImpl& tensor, std::vector<Name*>& found);
  // For a parameter that has moved, and has been read.
  void Follow(const Member& member, Watched& watched);
  void Clear();

 private:
  std::vector<Watched> all_;
  std::multimap<const c10::StorageImpl*, size_t> by_storage_;  // It is made at the first write.
};

// A member's meaning, complete.
steptape_meaning MeaningOf(const Member& member);

}  // namespace steptape::probe
