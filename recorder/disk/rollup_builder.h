#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "recorder/disk/arrangement.h"
#include "schema/model.h"

namespace steptape {

// Gathers the roll-up of one window: the steps whose numbers have the same quotient by `span`.
class RollUpBuilder {
 public:
  explicit RollUpBuilder(int64_t span) : span_(span) {}

  bool empty() const { return rollup_.steps.empty(); }
  // False for a step of another window. Also false once names that never repeat have made it far larger than a step.
  bool Takes(int64_t step) const {
    return empty() ||
           (step / span_ == rollup_.steps.front() / span_ && rollup_.rows.size() <= 2 * first_rows_ + kSpareRows);
  }

  // Each requires Takes() of the steps that it adds.
  void AddStep(const CapturedStep& step, const Arrangement& arrangement);
  void AddRollUp(const RollUp& finer);
  // Takes in one frame of events, if it is for a step that has been added.
  void AddEvents(int64_t step, const std::vector<Event>& events);
  // The same, for a step that came with a finer roll-up.
  void AddLateEvents(int64_t step, const std::vector<Event>& events);

  // Leaves the builder empty.
  RollUp Finish();

 private:
  static constexpr size_t kSpareRows = 1 << 15;
  uint32_t RowFor(const std::string& name, uint32_t slot, Kind kind);

  int64_t span_;
  RollUp rollup_;
  size_t first_rows_ = 0;  // Of the first thing added.
  std::map<std::tuple<std::string, uint32_t, Kind>, uint32_t, std::less<>> rows_by_name_;
  struct Output {
    uint32_t row;
    bool is_batch;
  };
  std::unordered_map<ContentId, std::vector<Output>, Hasher> rows_by_program_;
  uint64_t last_batch_ = 0;  // A digest. It outlasts a window.
};

}  // namespace steptape
