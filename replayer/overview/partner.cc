#include "replayer/overview/partner.h"

#include <algorithm>
#include <ranges>

#include "core/errors.h"
#include "core/text.h"
#include "schema/limits.h"

namespace steptape {

std::string_view Name(Fit fit) {
  return fit == Fit::kSame ? "same" : fit == Fit::kTransposed ? "transposed" : "reshaped";
}

Result<Partner::Walk> Partner::Walk::Over(const Part& part) {
  const Span<int64_t> whole = part.tensor.shape();
  STEPTAPE_ASSIGN(const std::vector<Range> ranges, ParseSlice(part.slice, whole));
  Walk walk;
  uint64_t stride = 1;
  for (size_t axis = ranges.size(); axis-- > 0; stride *= whole[axis]) {
    const Range& range = ranges[axis];
    walk.start += range.first * stride;
    if (range.count != 1)
      walk.axes.insert(walk.axes.begin(), {static_cast<uint64_t>(range.count), range.stride * stride});
  }
  return walk;
}

std::vector<int64_t> Partner::Walk::shape() const {
  std::vector<int64_t> counts(axes.size());
  std::ranges::transform(axes, counts.begin(), &Axis::count);
  return counts;
}

uint64_t Partner::Walk::count() const {
  uint64_t product = 1;
  for (const Axis& axis : axes) product *= axis.count;
  return product;
}

Result<Partner> Partner::Of(const Part& lead, const Part& own, std::optional<bool> transposed) {
  if (IsPacked(lead.tensor.row().dtype) != IsPacked(own.tensor.row().dtype))
    return Invalid("one tensor packs two numbers into each element, and the other does not");
  STEPTAPE_ASSIGN(Walk walk, Walk::Over(own));
  STEPTAPE_ASSIGN(const Walk whole, Walk::Over({lead.tensor, ""}));
  const bool shares_slice = Trim(own.slice).empty() && whole.count() == walk.count();
  STEPTAPE_ASSIGN(const Walk wanted, shares_slice ? Result<Walk>(whole) : Walk::Over(lead));
  if (wanted.count() != walk.count()) {
    const auto subject = [](const Part& part) { return Trim(part.slice).empty() ? "" : "the slice of "; };
    return Invalid("{}A has {} elements, and {}B has {}", subject(lead), wanted.count(), subject(own), walk.count());
  }
  const bool same = walk.shape() == wanted.shape();
  if (walk.axes.size() >= 2) {
    Walk turned = walk;
    std::iter_swap(turned.axes.rbegin(), turned.axes.rbegin() + 1);
    if (transposed.value_or(!same && turned.shape() == wanted.shape()))
      return Partner(own.tensor, std::move(turned), Fit::kTransposed, shares_slice);
  }
  return Partner(own.tensor, std::move(walk), same ? Fit::kSame : Fit::kReshaped, shares_slice);
}

Partner::Partner(const Tensor& tensor, Walk walk, Fit fit, bool shares_slice)
    : walk_(std::move(walk)),
      fit_(fit),
      shares_slice_(shares_slice),
      elements_per_block_(kValueBlockBytes / ElementSize(tensor.row().dtype)),
      readers_(fit == Fit::kTransposed ? tensor.block_count() : 1, ElementReader(tensor)) {}

Result<ElementReader::Element> Partner::Read(uint64_t offset, uint64_t position) {
  if (shares_slice_ && fit_ != Fit::kTransposed) return readers_[0].Read(offset);
  uint64_t rest = shares_slice_ ? offset : position, index = walk_.start;
  for (const Axis& axis : std::views::reverse(walk_.axes)) {
    index += rest % axis.count * axis.stride;
    rest /= axis.count;
  }
  return readers_[fit_ == Fit::kTransposed ? index / elements_per_block_ : 0].Read(index);
}

}  // namespace steptape
