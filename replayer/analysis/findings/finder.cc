#include "replayer/analysis/findings/finder.h"

#include <fmt/format.h>

#include "core/text.h"
#include "schema/files.h"

namespace steptape {

void RankSeries::Add(const StepView& view, uint64_t digest) {
  constexpr int64_t kRecentSteps = 2048;
  const int64_t step = view.step().number;
  samples.push_back({step, view.launch(), digest});
  if (samples.size() % (2 * kRecentSteps) != 0) return;
  std::erase_if(samples,
                [&](const Sample& old) { return old.step < step - kRecentSteps && old.step % kFineRollUpSpan != 0; });
}

std::string AndOthers(size_t count, std::string_view noun) {
  return count <= 1 ? "" : fmt::format(" The same goes for {}.", Counted(count - 1, "other " + std::string(noun)));
}

bool IsWithin(std::string_view path, std::string_view scope) {
  return scope.empty() || (path.starts_with(scope) && (path.size() == scope.size() || path[scope.size()] == '.'));
}

void PointAt(const Entry& op, const Step& step, Place& place) {
  place.op_type = op.node->type;
  place.phase = op.node->phase;
  place.source = step.layout->SourceOf(op);
  place.lines = step.layout->LinesOf(op);
}

}  // namespace steptape
