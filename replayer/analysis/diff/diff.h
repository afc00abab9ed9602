#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/selector.h"
#include "replayer/analysis/measuring/distance.h"
#include "replayer/trace/trace.h"

namespace steptape {

struct DiffOptions {
  // Without a rank it compares each rank with its like, or whole tensors if the runs are sharded differently.
  TraceOptions a = {};
  TraceOptions b = {};
  StepSet steps = StepSet::All();
  std::vector<Selector> include = {};
  std::vector<Selector> exclude = {};
  // Without one, tensors must have the same bits.
  std::optional<Tolerance> tolerance = {};
  std::function<void(uint64_t steps_done, uint64_t steps)> progress = {};
};

enum class Cause {
  kInput,    // What entered the step from outside.
  kRng,      // The state of a generator.
  kState,    // Parameters, buffers or optimizer state, with nothing in the step to explain it.
  kProgram,  // Other ops, arguments or wiring.
  kKernel,   // The same op on the same inputs.
  kUnknown,  // The trace does not show it, as when it lies inside a module.
};
std::string_view Name(Cause cause);

// The tensors of a step that are not close.
struct Ranking {
  static constexpr size_t kMost = 50;

  uint64_t count = 0;
  std::vector<std::pair<Place, Closeness>> worst;  // Of those with values, by their relative error.

  void Add(const Tensor& of_b, const Distance& distance);
};

struct Divergence {
  // Only one run may have the op or tensor.
  std::optional<Place> a;
  std::optional<Place> b;
  Cause cause = Cause::kKernel;
  std::string message;
  std::optional<Closeness> closeness = {};  // Of the first tensor that differs, if both runs have its values.
  std::string evidence = {};                // A sentence on that tensor.
  // Between the ranks of one run: the most that agree, whether they are over half, and the rest.
  RankList agreeing = {};
  bool by_majority = false;
  RankList outliers = {};
  // That tensor, in A and in B. The cause may be an op before it.
  std::optional<std::pair<Place, Place>> tensors = {};
  Ranking ranking = {};  // Only with a tolerance.

  // Sets what is said of that tensor.
  void Show(const Tensor& of_a, const Tensor& of_b, const std::optional<Closeness>& measured);
  const Place& place() const { return b ? *b : *a; }  // NOLINT(bugprone-unchecked-optional-access)
};

struct DiffReport {
  struct Setting {
    std::string key, a, b;
  };
  std::optional<Divergence> first;
  uint64_t steps = 0;  // That were compared.
  uint64_t tensors = 0;
  // Tensors and steps that could not be told equal or not, and why the first could not.
  uint64_t undecided = 0;
  std::string why_undecided;
  uint64_t alike = 0;  // Those of them that lack values, and whose summaries are within the tolerance.
  std::optional<std::pair<Place, Closeness>> farthest;  // Of those that differ within the tolerance.
  std::vector<Setting> environment;                     // Where the two differ.
  std::vector<std::string> notes;                       // On what one run alone has.

  void Undecided(std::string why) {
    if (undecided++ == 0) why_undecided = std::move(why);
  }
  // Adds a note, unless it has that one.
  void Note(std::string text);
  // For a pair whose bits differ, and that is not proven apart.
  void LetPass(const Tensor& of_b, const Distance& distance);
  // Nothing if it is not known.
  std::optional<bool> equal() const {
    return first ? std::optional(false) : undecided > 0 ? std::nullopt : std::optional(true);
  }
};

Result<std::vector<Selector>> ParseSelectors(const std::vector<std::string>& patterns);
// Whether it matches `include`, if that has any, and not `exclude`.
bool IsPicked(const std::vector<Selector>& include, const std::vector<Selector>& exclude, const Tensor& tensor);
// Like "float32 [4, 8] from -1 to 2, mean 0.5". It must have a summary.
std::string DescribeContents(const Tensor& tensor);

// Finds the first divergence of two runs, in the steps that both have. Fails with kNotRecorded if there are none.
Result<DiffReport> Diff(const std::string& a, const std::string& b, const DiffOptions& options);

}  // namespace steptape
