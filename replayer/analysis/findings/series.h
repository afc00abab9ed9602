#pragma once

#include <deque>
#include <map>
#include <optional>

#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/step_view.h"

// Findings about one number over time: the loss, the gradients' norm, the loss scale.
namespace steptape {

// The last finite values of a series, and its first ones.
class History {
 public:
  void Add(double value);
  size_t size() const { return recent_.size(); }
  // Of the last `count` values at most.
  double Median(size_t count = SIZE_MAX) const;
  double Max() const;
  // Estimates the standard deviation of the noise from the last `count` changes, so that a trend does not add to it.
  double Noise(size_t count) const;
  double EarlyMedian() const;

 private:
  std::deque<double> recent_;
  std::vector<double> early_;
};

// Loss spikes and exploding gradients. Those that come within a few steps of each other are one finding.
class InstabilityFinder {
 public:
  void Add(const StepView& view);
  void Finish(std::vector<Diagnosis>& diagnoses);

 private:
  struct Episode {
    Diagnosis diagnosis;
    std::optional<Diagnosis> companion = {};
    int64_t last_step = diagnosis.when;
  };
  struct Losses {
    History values;
    History rises;   // Of each value above the level before it.
    History counts;  // Of the batches in a step.
  };
  void AddLoss(const StepView& view, uint32_t optimizer);
  void AddGradients(const StepView& view);
  void Note(Diagnosis diagnosis);

  // They need not be of one scale.
  std::map<uint32_t, Losses> logged_;
  Losses differentiated_;
  History norms_;
  std::vector<Episode> episodes_;
};

// Tells a loss scale that collapses from one that finds its level, and now and then tries a higher one.
class ScaleFinder {
 public:
  // `overflow` is where the step's gradients overflowed, if that is known.
  void Add(const StepView& view, const std::optional<Place>& overflow);
  // Adds a finding, or else a note if any step was skipped.
  void Finish(std::vector<Diagnosis>& diagnoses, std::vector<std::string>& notes);

 private:
  struct SkippedUpdate {
    Place place;
    double scale;
  };
  size_t FirstOfDecline() const;

  std::vector<SkippedUpdate> skips_;
  double highest_good_scale_ = 0;
  size_t skips_in_a_row_ = 0;
  std::optional<size_t> collapse_;  // The skip with which it began.
  double lowest_scale_ = 0;
};

}  // namespace steptape
