// What diff's report says of the tensors that it is given.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "replayer/analysis/diff/diff.h"

namespace steptape {

std::string_view Name(Cause cause) {
  constexpr std::array<std::string_view, 6> kNames = {"input", "rng", "state", "program", "kernel", "unknown"};
  return kNames.at(static_cast<size_t>(cause));
}

std::string DescribeContents(const Tensor& tensor) {
  const Summary& s = tensor.row().summary;
  const std::string layout = fmt::format("{} {}", Name(tensor.row().dtype), FormatShape(tensor.shape()));
  if (s.count == 1 && s.all_finite()) return fmt::format("{}, {:.9g}", layout, s.max);
  const bool by_norm = s.unknown != 0 && std::isnan(s.mean);
  return fmt::format("{} from {:.6g} to {:.6g}, {}{}{}", layout, s.min, s.max,
                     by_norm ? fmt::format("L2 {:.6g}", s.l2()) : fmt::format("mean {:.9g}", s.mean),
                     s.all_finite() ? "" : ", ", DescribeNonFinite(s));
}

void Ranking::Add(const Tensor& of_b, const Distance& distance) {
  ++count;
  if (!distance.closeness) return;
  const auto after =
      std::ranges::find_if(worst, [&](const auto& other) { return other.second.relative_error < distance.error; });
  worst.emplace(after, of_b.place(), *distance.closeness);
  if (worst.size() > kMost) worst.pop_back();
}

void Divergence::Show(const Tensor& of_a, const Tensor& of_b, const std::optional<Closeness>& measured) {
  closeness = measured;
  tensors = {of_a.place(), of_b.place()};
  evidence = fmt::format("{} is {} in A, and {} in B.", of_b.name(), DescribeContents(of_a), DescribeContents(of_b));
}

void DiffReport::Note(std::string text) {
  if (std::ranges::count(notes, text) == 0) notes.push_back(std::move(text));
}

void DiffReport::LetPass(const Tensor& of_b, const Distance& distance) {
  if (distance.unmeasured) {
    alike += distance.unmeasured->code == ErrorCode::kNotRecorded ? 1 : 0;
    Undecided("their bits differ, and " + distance.unmeasured->message);
  } else if (distance.closeness && (!farthest || distance.closeness->max_abs_error > farthest->second.max_abs_error)) {
    farthest = {of_b.place(), *distance.closeness};
  }
}

}  // namespace steptape
