#pragma once

#include <memory>

#include "entries.h"
#include "exchanges.h"
#include "forward_ops.h"
#include "lineage.h"
#include "parameter_watch.h"
#include "recipe_builder.h"

namespace steptape::probe {

// What the probe remembers during one step, and the recording that involves several of those things. Steps hand it on,
// emptied but for its names.
class StepMemory {
 public:
  explicit StepMemory(const Host& host);

  void BeginStep(const StepSettings& settings);
  void BeginRecipe(std::span<const Member> members, const StateRequest& request);
  // For a step in which something has run that no recipe can describe.
  void DropRecipe();
  void EndStep();
  // Whether it is worth handing on. Names that never come again would pile up.
  bool IsReusable() const;

  const StepSettings& settings() const { return settings_; }
  // Null unless the step is rerunnable. Tentative ops stay out of it.
  RecipeBuilder* recipe() { return is_rerunnable_ && !entries.has_mark() ? recipe_.get() : nullptr; }

  // See Probe::begin_tentative.
  bool BeginTentative();
  void EndTentative(const char* graph, uint64_t calls);

  // Names a tensor that the step begins with.
  void Declare(const Member& member);
  // The name of a declared parameter's gradient, or null.
  Name* GradientOf(const c10::TensorImpl* parameter);

  // Records an entry that shows memory and is no op. A rerun checks it.
  Producer Show(const Entry& entry, std::span<Output> outputs);
  // The parameters may be about to be updated, on their devices' current streams.
  void NoteUpdateStreams();
  std::optional<c10::Stream> UpdateStreamOf(c10::Device device) const;
  // Records a parameter's gradient as it is now, if it has one.
  void ShowGradient(const c10::TensorImpl& parameter, bool unchanged);
  // A backward pass is about to add to a parameter's gradient. If nothing seems to have cleared that since an update,
  // this records what it holds. It may still be zero, since a write through `.data` leaves its version as it is.
  void ShowCarriedGradient(const c10::TensorImpl& parameter);
  void RecordCarried(Name& owner, Output gradient);
  // Records the gradients that an optimizer is about to use, where the trace does not have them like that. See
  // Probe::record_update.
  void ShowGradientsFor(int32_t optimizer, std::span<const Member> members);
  // At level "modules", a gradient's edges lead to its parameter and to the parameter's module.
  void LinkToParameter(Name& parameter, Entry& gradient);
  // Notes that the outputs were written by what `entries.Record` returned.
  void NoteWrites(Producer producer, std::span<const Output> outputs);
  // Code has run that may have written to any tensor without an op, as a custom kernel does.
  void Distrust();

  Names names;
  OpCounts outside_modules;
  Writers writers;
  ForwardOps forward_ops;
  Lineage lineage{parameters_};
  Entries entries;
  Exchanges exchanges;
  ParameterWatch watch;
  // The ops of compiled forward graphs, by the number of each graph's autograd node.
  ska::flat_hash_map<int64_t, std::vector<Producer>> compiled_ops;
  uint64_t replays = 0;  // Of CUDA graphs.

 private:
  Entry EntryOfGradient(Name& parameter, const Output& gradient);
  bool HasChanged(Name& name, const c10::TensorImpl& gradient);
  void RecordResults(const Exchange& exchange, bool arrived);

  const Host& host_;
  StepSettings settings_ = {};
  Parameters parameters_;
  OpCounts outside_modules_at_mark_;
  std::vector<c10::Stream> update_streams_;
  std::unique_ptr<RecipeBuilder> recipe_;
  std::string recipe_settings_;
  bool is_rerunnable_ = false;
  uint64_t updates_ = 0;  // Of all steps so far.
};

}  // namespace steptape::probe
