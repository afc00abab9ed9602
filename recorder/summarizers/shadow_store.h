#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/hash.h"
#include "schema/model.h"

namespace steptape {

// A copy of a parameter's last value, or of a sample of it, on the parameter's own device.
struct Shadow {
  std::string name;
  DType dtype = DType::kUnknown;
  std::vector<int64_t> shape;
  DeviceMemory device;
  bool is_sample = false;  // It holds the elements of sample.h.
  bool is_frozen = false;  // It is a sample because its parameter is not expected to change.
  uint64_t budgeted_bytes = 0;
  std::shared_ptr<uint8_t> bytes;

  std::mutex mutex;  // Guards the rest, and on the host the bytes.
  std::string placement;
  std::vector<int64_t> whole_shape;
  int64_t step = kNoStep;    // The one that it dates from.
  uint64_t fingerprint = 0;  // If it is frozen, the whole parameter's in that step.

  // Makes it date from `new_step`, and says whether it dated from `previous_step`.
  bool MoveOn(const TensorView& value, int64_t new_step, int64_t previous_step);
  // It must be no sample.
  TensorView View() const;
};

// The shadows from which each parameter's change is measured. Whole copies are made while they fit the budget, first
// come first served, and the other parameters get a sample. Thread-safe.
class ShadowStore {
 public:
  // It gives null if there is no memory.
  using Allocator = std::function<std::shared_ptr<uint8_t>(uint64_t bytes)>;

  explicit ShadowStore(uint64_t budget_bytes) : is_on_(budget_bytes > 0), free_bytes_(budget_bytes) {}

  // Null if the parameter can have none. A new one for a frozen parameter is only a sample.
  std::shared_ptr<Shadow> ShadowFor(std::string_view name, const TensorView& value, const Allocator& allocate,
                                    bool is_frozen = false);
  // For a frozen parameter that has changed.
  void DropSample(std::string_view name);
  // Those that are no samples, by name.
  std::vector<std::shared_ptr<Shadow>> WholeCopies();
  void Clear();

 private:
  const bool is_on_;
  std::mutex mutex_;
  uint64_t free_bytes_;
  StringMap<std::shared_ptr<Shadow>> shadows_;
};

}  // namespace steptape
