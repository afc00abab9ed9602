#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/hash.h"
#include "schema/model.h"

namespace steptape {

// The last value of each parameter that fits the budget, first come first served, so that its change can be measured
// in the same pass as its summary. Thread-safe.
class ShadowStore {
 public:
  explicit ShadowStore(uint64_t budget_bytes) : free_bytes_(budget_bytes) {}

  // Summarises `value` into `row` as parameter `name` in `step`. It has a change if the copy dates from
  // `previous_step`.
  void Summarize(std::string_view name, const TensorView& value, int64_t step, int64_t previous_step,
                 SummaryOptions options, TensorRow& row);
  // Visits the copies that date from `step`, by name.
  void ForEachOf(int64_t step, const std::function<void(const std::string& name, const TensorView& value)>& visit);

 private:
  struct Shadow {
    std::mutex mutex;
    DType dtype = DType::kUnknown;
    std::vector<int64_t> shape;
    std::string placement;
    std::vector<int64_t> whole_shape;
    Bytes bytes;
    int64_t step = kNoStep;
  };
  // Null if it does not fit.
  std::shared_ptr<Shadow> ShadowFor(std::string_view name, const TensorView& value);

  std::mutex mutex_;
  uint64_t free_bytes_;
  StringMap<std::shared_ptr<Shadow>> shadows_;
};

}  // namespace steptape
