#pragma once

#include <optional>

#include "core/hash.h"
#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/step_view.h"

// Findings about single tensors over time. Each finder names the first such tensor, and counts the others.
namespace steptape {

// Gathers the tensors that show a symptom for several steps. A step that cannot be judged, because it is not finite,
// was skipped or was not read, neither counts nor ends a streak.
class Streaks {
 public:
  // `describe` is called when a streak begins. It counts once it has lasted `needed` steps.
  template <typename Describe>
  void Observe(const Tensor& tensor, bool shows, size_t needed, const Describe& describe) {
    const std::string& name = tensor.node().name;
    if (!shows) {
      if (!open_.empty()) open_.erase(name);
      return;
    }
    auto streak = open_.find(name);
    if (streak == open_.end()) streak = open_.emplace(name, Streak{describe()}).first;
    auto& [start, length] = streak->second;
    if (++length < needed) return;
    if (!first_) first_ = start;
    if (first_->place.tensor == start.place.tensor && length > longest_) {
      longest_ = length;
      span_ = {start.place.step, tensor.step().number};
    }
    counted_.try_emplace(name);
  }
  bool found() const { return first_.has_value(); }
  void Finish(std::vector<Diagnosis>& diagnoses);

 private:
  struct Streak {
    Diagnosis start;
    size_t length = 0;
  };
  StringMap<Streak> open_;
  StringMap<bool> counted_;
  std::optional<Diagnosis> first_;
  size_t longest_ = 0;  // Of the first tensor's streaks.
  StepRange span_;      // Of that one.
};

// Values that grow, step by step, towards the end of their dtype.
class GrowthFinder {
 public:
  void Add(const StepView& view);
  void Finish(std::vector<Diagnosis>& diagnoses);

 private:
  struct Growth {
    int64_t first_step = 0;
    double first = 0;
    double record = 0;
    int rises = 0;
  };
  void Observe(const Tensor& tensor, Growth& growth);

  StringMap<Growth> by_name_;
  std::vector<Growth*> by_row_;
  std::vector<bool> padded_;
  std::optional<Diagnosis> found_;
  double highest_ = 0;  // Of the tensor that was found.
};

// Layers that cannot learn: dead and saturated activations, and vanishing gradients, which those would explain.
class StarvationFinder {
 public:
  void Add(const StepView& view);
  void Finish(std::vector<Diagnosis>& diagnoses);

 private:
  enum class Shape { kRectifier, kTanh, kSigmoid };
  void FindActivations(const StepView& view);
  void AddActivation(const Tensor& tensor, Shape shape);
  void AddGradients(const StepView& view);

  std::vector<std::pair<const Entry*, Shape>> activations_;
  Streaks dead_;
  Streaks saturated_;
  Streaks vanishing_;
};

// Parameters that get a gradient and never move.
class StuckFinder {
 public:
  void Add(const StepView& view);
  void Finish(std::vector<Diagnosis>& diagnoses);

 private:
  struct Parameter {
    std::optional<Place> first_push;  // The first step in which it had a gradient that counts.
    size_t order = 0;
    uint64_t fingerprint = 0;
    uint64_t pushes = 0;
    bool moved = false;
  };
  StringMap<Parameter> parameters_;
};

}  // namespace steptape
