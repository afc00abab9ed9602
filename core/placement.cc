#include "core/placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "core/errors.h"
#include "core/strided.h"
#include "core/text.h"

namespace steptape {
namespace {

using Role = MeshAxis::Role;

constexpr std::array<std::string_view, 6> kKeys = {"sbp", "mesh", "ranks", "devices", "per_node", "cut"};
constexpr std::array<std::string_view, 8> kReductions = {"sum", "avg", "min", "max", "product", "band", "bor", "bxor"};
constexpr size_t kMostAxes = 16;
constexpr int64_t kLargestPiece = int64_t{1} << 40;

Result<MeshAxis> ParseAxis(std::string_view text) {
  const std::string_view inside =
      text.size() > 3 && text[1] == '(' && text.back() == ')' ? text.substr(2, text.size() - 3) : "";
  if (text == "B" || text == "R") return MeshAxis();
  if (text == "P") return MeshAxis{.role = Role::kPartial};
  if (const int64_t dimension = ParseInteger(inside).value_or(-1);
      text.starts_with('S') && dimension >= 0 && dimension < int64_t{kMaxDimensions}) {
    return MeshAxis{.role = Role::kSplit, .dimension = static_cast<uint32_t>(dimension)};
  }
  if (const std::vector<std::string_view> numbers = Split(inside, ":"); text.starts_with('F') && numbers.size() == 2) {
    const int64_t start = ParseInteger(numbers[0]).value_or(-1), piece = ParseInteger(numbers[1]).value_or(0);
    if (start >= 0 && piece > 0 && start <= kLargestPiece * kMaxRanks && piece <= kLargestPiece)
      return MeshAxis{.role = Role::kFlat, .start = start, .piece = piece};
  }
  if (const auto* name = std::ranges::find(kReductions, inside); text.starts_with('P') && name != kReductions.end())
    return MeshAxis{.role = Role::kPartial, .reduction = static_cast<Reduction>(name - kReductions.begin())};
  if (text.starts_with('X') && !inside.empty()) return MeshAxis{.role = Role::kForeign, .name = std::string(inside)};
  return Invalid("'{}' is none of S(dimension), F(start:piece), B, P, and P(reduction) with {}", text,
                 fmt::join(kReductions, ", "));
}

// One of OneFlow's: "0:0-3" for devices of a node, or "@0:1" for those of a rank.
struct DeviceName {
  bool of_rank;
  int64_t owner, first, last;
};

Result<DeviceName> ParseDeviceName(std::string_view text) {
  const bool of_rank = text.starts_with('@');
  const std::vector<std::string_view> halves = Split(text.substr(of_rank ? 1 : 0), ":"),
                                      ends = Split(halves.back(), "-");
  const DeviceName name = {of_rank, ParseInteger(halves[0]).value_or(-1), ParseInteger(ends[0]).value_or(-1),
                           ParseInteger(ends.back()).value_or(-1)};
  if (halves.size() != 2 || ends.size() > 2 || name.owner < 0 || name.first < 0 || name.last < name.first ||
      std::max(name.owner, name.last) >= kMaxRanks) {
    return Invalid("'{}' is no device name, like 0:0-3 or @0:1", text);
  }
  return name;
}

// The start and the size of one piece of `count` elements.
std::pair<int64_t, int64_t> Piece(int64_t count, int64_t pieces, int64_t index, bool balanced) {
  const int64_t each = count / pieces, left_over = count % pieces;
  if (balanced) return {index * each + std::min(index, left_over), each + (index < left_over ? 1 : 0)};
  const int64_t chunk = each + (left_over > 0 ? 1 : 0), start = std::min(index * chunk, count);
  return {start, std::min(chunk, count - start)};
}

Result<Box> FlatBox(const MeshAxis& axis, int64_t index, const std::vector<int64_t>& whole) {
  const auto count = static_cast<int64_t>(ElementCount(whole).value_or(0));
  if (whole.empty() || count > axis.piece * axis.size - axis.start)
    return Invalid("shape {} does not fit the flat buffer of {}", FormatShape(whole), Format(axis));
  const auto cut = [&](int64_t rank) { return std::clamp<int64_t>(rank * axis.piece - axis.start, 0, count); };
  Box box = {std::vector<int64_t>(whole.size(), 1), std::vector<int64_t>(whole.size()),
             std::vector<int64_t>(whole.size(), 1)};
  box.whole_shape.back() = count;
  box.offset.back() = cut(index);
  box.shape.back() = cut(index + 1) - cut(index);
  return box;
}

}  // namespace

std::string Format(const MeshAxis& axis) {
  if (axis.role == Role::kBroadcast) return "B";
  if (axis.role == Role::kSplit) return fmt::format("S({})", axis.dimension);
  if (axis.role == Role::kFlat) return fmt::format("F({}:{})", axis.start, axis.piece);
  if (axis.role == Role::kForeign) return fmt::format("X({})", axis.name);
  return fmt::format("P({})", kReductions.at(static_cast<size_t>(axis.reduction)));
}

Result<Placement> Placement::Parse(std::string_view text) {
  if (text.size() > kMaxTextBytes) return Invalid("a placement's text is longer than {} bytes", kMaxTextBytes);
  std::map<std::string_view, std::string_view> given;
  for (const std::string_view word : Split(text, " ")) {
    const std::string_view key = word.substr(0, word.find('='));
    if (word.empty()) continue;
    if (word.size() <= key.size() + 1 || std::ranges::count(kKeys, key) == 0 ||
        !given.emplace(key, word.substr(key.size() + 1)).second) {
      return Invalid("'{}' in placement '{}' must be KEY=VALUE, once for any of {}", word, text,
                     fmt::join(kKeys, ", "));
    }
  }
  const bool has_devices = given.contains("devices");
  if (!given.contains("sbp") || given.contains("ranks") == has_devices)
    return Invalid("placement '{}' needs sbp, and either ranks or devices", text);

  Placement placement;
  std::vector<std::string> roles, sizes;
  for (const std::string_view role : Split(given["sbp"], ",")) {
    STEPTAPE_ASSIGN(placement.axes_.emplace_back(), ParseAxis(role));
    roles.push_back(Format(placement.axes_.back()));
  }
  if (has_devices) {
    STEPTAPE_TRY(placement.ParseDevices(given["devices"], given["per_node"]));
  } else {
    STEPTAPE_ASSIGN(placement.ranks_, RankList::Parse(given["ranks"]));
  }
  STEPTAPE_TRY(placement.ParseMesh(given["mesh"]));
  if (const auto flat = std::ranges::count(placement.axes_, Role::kFlat, &MeshAxis::role);
      flat > 0 && flat + std::ranges::count(placement.axes_, Role::kSplit, &MeshAxis::role) > 1)
    return Invalid("placement '{}' has F beside another F or an S", text);
  const std::string_view usual_cut = has_devices ? "balanced" : "chunks",
                         cut = given["cut"].empty() ? usual_cut : given["cut"];
  if (cut != "balanced" && cut != "chunks") return Invalid("cut is '{}', and must be chunks or balanced", cut);
  placement.balanced_ = cut == "balanced";

  sizes.reserve(placement.axes_.size());
  for (const MeshAxis& axis : placement.axes_) sizes.push_back(std::to_string(axis.size));
  placement.text_ = "sbp=" + Join(roles, ",") + (sizes.size() > 1 ? " mesh=" + Join(sizes, "x") : "") +
                    (has_devices ? fmt::format(" devices={}", given["devices"]) : " ranks=" + placement.ranks_.text()) +
                    (has_devices && !given["per_node"].empty() ? fmt::format(" per_node={}", given["per_node"]) : "") +
                    (cut != usual_cut ? fmt::format(" cut={}", cut) : "");
  return placement;
}

Status Placement::ParseDevices(std::string_view names, std::string_view per_node_text) {
  std::vector<DeviceName> parsed;
  int64_t per_node = 1, total = 0;
  for (const std::string_view text : Split(names, ",")) {
    STEPTAPE_ASSIGN(const DeviceName name, ParseDeviceName(text));
    parsed.push_back(name);
    if (!name.of_rank) per_node = std::max(per_node, name.last + 1);
    total += name.last - name.first + 1;
  }
  if (!per_node_text.empty()) per_node = ParseInteger(per_node_text).value_or(0);
  if (per_node < 1 || per_node > kMaxRanks)
    return Invalid("per_node is '{}', and must be a count of processes", per_node_text);
  if (total > kMaxRanks) return Invalid("there are over {} devices", kMaxRanks);
  std::set<std::pair<int64_t, int64_t>> entries;  // OneFlow sorts them, and drops repeats.
  for (const auto& [of_rank, owner, first, last] : parsed) {
    for (int64_t device = first; device <= last; ++device)
      entries.emplace(of_rank ? owner : owner * per_node + device % per_node, device);
  }
  int64_t previous = -1;
  for (const auto& [rank, device] : entries) {
    if (rank >= kMaxRanks) return Invalid("there are over {} ranks", kMaxRanks);
    if (std::exchange(previous, rank) == rank)
      return Invalid("rank {} has several devices in '{}', and a rank can record only one part", rank, names);
    ranks_.Append(rank);
    devices_.push_back(device);
  }
  return {};
}

Status Placement::ParseMesh(std::string_view text) {
  const std::vector<std::string_view> sizes = Split(text, "x");
  if (axes_.size() > kMostAxes) return Invalid("a mesh has over {} axes", kMostAxes);
  if (sizes.size() != axes_.size())
    return Invalid("sbp has {} entries, so mesh must have as many sizes, as in 2x4", axes_.size());
  uint64_t product = 1;
  for (size_t i = 0; i < sizes.size() && product <= kMaxRanks; ++i) {
    axes_[i].size =
        text.empty() ? ranks_.size() : std::clamp<int64_t>(ParseInteger(sizes[i]).value_or(0), 0, kMaxRanks + 1);
    product *= axes_[i].size;
  }
  return product == ranks_.size() ? Status()
                                  : Invalid("a mesh of {} does not have {}", text, Counted(ranks_.size(), "rank"));
}

bool Placement::Has(Role role) const {
  return std::ranges::any_of(axes_, [&](const MeshAxis& axis) { return axis.role == role && axis.size > 1; });
}

uint32_t Placement::part_count() const {
  uint32_t count = 1;
  for (const MeshAxis& axis : axes_) count *= axis.role == Role::kBroadcast ? 1 : axis.size;
  return count;
}

uint32_t Placement::PartAt(uint32_t index) const {
  uint32_t part = 0, stride = ranks_.size();
  for (const MeshAxis& axis : axes_) {
    stride /= axis.size;
    if (axis.role != Role::kBroadcast) part = part * axis.size + index / stride % axis.size;
  }
  return part;
}

Result<Box> Placement::BoxAt(uint32_t index, Span<int64_t> whole_shape) const {
  const std::vector<int64_t> whole(whole_shape.begin(), whole_shape.end());
  Box box = {whole, std::vector<int64_t>(whole.size()), whole};
  uint32_t stride = ranks_.size();
  for (const MeshAxis& axis : axes_) {
    stride /= axis.size;
    if (axis.role == Role::kForeign && axis.size > 1)
      return MakeError(ErrorCode::kUnsupported, "it is placed by {}, whose parts Steptape cannot join", axis.name);
    if (axis.role == Role::kFlat) {
      STEPTAPE_ASSIGN(box, FlatBox(axis, index / stride % axis.size, whole));
    }
    if (axis.role != Role::kSplit) continue;
    if (axis.dimension >= whole.size())
      return Invalid("shape {} has no dimension {} to split", FormatShape(whole), axis.dimension);
    int64_t& size = box.shape[axis.dimension];
    if (balanced_ && size > 0 && size < axis.size)
      return Invalid("a balanced cut cannot make {} parts of {}", axis.size, size);
    const auto [start, piece] = Piece(size, axis.size, index / stride % axis.size, balanced_);
    box.offset[axis.dimension] += start;
    size = piece;
  }
  return box;
}

Result<Box> Placement::Fit(uint32_t rank, Span<int64_t> shape, Span<int64_t> whole_shape) const {
  const std::optional<uint32_t> index = ranks_.IndexOf(rank);
  if (!index) return Invalid("rank {} is not in its placement, {}", rank, text_);
  STEPTAPE_ASSIGN(Box box, BoxAt(*index, whole_shape));
  // An empty part may have lost its other sizes.
  if (std::ranges::equal(shape, box.shape) ||
      (std::ranges::count(shape, 0) > 0 && std::ranges::count(box.shape, 0) > 0))
    return box;
  return Invalid("the part on rank {} has shape {}, where {} gives it {} of {}", rank, FormatShape(shape), text_,
                 FormatShape(box.shape), FormatShape(whole_shape));
}

}  // namespace steptape
