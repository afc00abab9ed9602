#pragma once

#include <memory>
#include <vector>

#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/step_view.h"

namespace steptape {

// The steps of a roll-up that must be read. Its first step always is.
struct StepChoice {
  std::vector<int64_t> steps = {};
  bool all = false;
  bool new_ops = false;  // Those in which an op first ran, or ran in another way, each with the step before it.
};

// A digest for each step that was read, which the ranks with the same `set` compare among themselves.
struct RankSeries {
  struct Sample {
    int64_t step;
    uint64_t launch;  // Steps that ranks ran together have the same.
    uint64_t digest;
  };
  Symptom symptom;
  uint64_t set;
  Place place;  // Of the first tensor in the first digest.
  std::vector<Sample> samples = {};

  // A long series keeps its latest samples, and of the earlier ones those that every rank has.
  void Add(const StepView& view, uint64_t digest);
};

// What the finders of one rank have found.
struct Conclusions {
  std::vector<Diagnosis> diagnoses;
  std::vector<std::string> notes;
  std::vector<RankSeries> series;
};

// Looks for one kind of trouble in one rank's steps. It needs only summaries. docs/findings.md gives each one's rule.
class Finder {
 public:
  // While a run goes on, what may still mend itself must have lasted this many steps.
  static constexpr size_t kPatience = 50;

  virtual ~Finder() = default;

  // Steps come in order, but not all of them come.
  virtual void Add(const StepView& view) = 0;
  // For an initial state, and for a step that has since got a logged number that is not finite.
  virtual void AddOutOfTurn(const StepView& /*view*/) {}
  // A long run is read through its roll-ups. This gets each before its steps, and chooses those that may show an event.
  virtual void Skim(const RollUp& rollup, StepChoice& choice) = 0;
  // Whether it has seen the start of something, and needs the next step whatever was chosen.
  virtual bool NeedsNextStep() const { return false; }
  // It may be called again after more steps.
  virtual void Conclude(bool run_has_ended, Conclusions& found) const = 0;
};

// " The same goes for 2 other parameters.", or "" for a count of 1.
std::string AndOthers(size_t count, std::string_view noun);
// Whether the module or tensor at `path` is the module at `scope`, or lies inside it.
bool IsWithin(std::string_view path, std::string_view scope);
// Gives a place the type and the line of an op.
void PointAt(const Entry& op, const Step& step, Place& place);

}  // namespace steptape
