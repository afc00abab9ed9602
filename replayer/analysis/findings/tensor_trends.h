#pragma once

#include <optional>

#include "core/hash.h"
#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/step_view.h"

// Findings about single tensors over time. Each finder names the first such tensor, and counts the others.
namespace steptape {

// Gathers the tensors that show a symptom for several steps in a row.
class Streaks {
 public:
  // `describe` is called when a streak begins. It counts once it has lasted `needed` steps.
  template <typename Describe>
  void Observe(const std::string& name, bool shows, size_t needed, const Describe& describe) {
    if (!shows) {
      if (!open_.empty()) open_.erase(name);
      return;
    }
    auto streak = open_.find(name);
    if (streak == open_.end()) streak = open_.emplace(name, Streak{describe()}).first;
    if (++streak->second.length < needed) return;
    if (!first_) first_ = streak->second.start;
    if (first_->place.tensor == streak->second.start.place.tensor) longest_ = std::max(longest_, streak->second.length);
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
  size_t longest_ = 0;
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
