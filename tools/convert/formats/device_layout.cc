#include "tools/convert/formats/device_layout.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "core/errors.h"
#include "core/strided.h"

namespace steptape::convert {
namespace {

constexpr int64_t kCube = 16;
constexpr int64_t kLargestC0 = 256;

constexpr int64_t Up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

// Sizes, or an index. A matrix has its batch in n, its rows in h and its columns in w.
struct Axes {
  int64_t n = 1, c = 1, d = 1, h = 1, w = 1;

  int64_t& operator[](char axis) { return axis == 'N' ? n : axis == 'C' ? c : axis == 'D' ? d : axis == 'H' ? h : w; }
};

struct Blocking {
  std::vector<int64_t> device_shape;
  std::function<int64_t(const Axes&)> offset;
};

Blocking Channels(const Axes& s, int64_t c0, bool with_depth) {
  const int64_t c1 = Up(s.c, c0);
  return {
      with_depth ? std::vector{s.n, s.d, c1, s.h, s.w, c0} : std::vector{s.n, c1, s.h, s.w, c0},
      [=](const Axes& i) { return ((((i.n * s.d + i.d) * c1 + i.c / c0) * s.h + i.h) * s.w + i.w) * c0 + i.c % c0; }};
}

// As many groups as fill whole cubes lie along one diagonal. With one group this is the plain FRACTAL_Z.
Blocking Filter(const Axes& s, int64_t c0, int64_t groups) {
  const int64_t m = s.n / groups;
  const int64_t merged = std::min(groups, std::lcm(c0 / std::gcd(s.c, c0), kCube / std::gcd(m, kCube)));
  const int64_t c1 = Up(merged * s.c, c0), n1 = Up(merged * m, kCube);
  return {{Up(groups, merged) * s.d * c1 * s.h * s.w, n1, kCube, c0}, [=](const Axes& i) {
            const int64_t group = i.n / m, x = group % merged * s.c + i.c, y = group % merged * m + i.n % m;
            const int64_t plane = ((((group / merged) * s.d + i.d) * c1 + x / c0) * s.h + i.h) * s.w + i.w;
            return (plane * n1 * kCube + y) * c0 + x % c0;
          }};
}

Blocking FilterOfFour(const Axes& s) {
  const int64_t n1 = Up(s.n, kCube);
  return {{Up(4 * s.h * s.w, kCube), n1, kCube, kCube}, [=](const Axes& i) {
            const int64_t j = (i.h * s.w + i.w) * 4 + i.c;
            return (j / kCube * n1 * kCube + i.n) * kCube + j % kCube;
          }};
}

Blocking Diagonal(const Axes& s, int64_t c0) {
  return {{Up(s.c, c0), s.h, s.w, s.n, c0, c0}, [=](const Axes& i) {
            return ((((i.c / c0 * s.h + i.h) * s.w + i.w) * s.n + i.n) * c0 + i.c % c0) * c0 + i.c % c0;
          }};
}

Blocking ColumnsOfCubes(const Axes& s, int64_t c0) {
  const int64_t k1 = Up(s.w, c0), r1 = Up(s.h, kCube);
  return {{s.n, k1, r1, kCube, c0},
          [=](const Axes& i) { return ((i.n * k1 + i.w / c0) * r1 * kCube + i.h) * c0 + i.w % c0; }};
}

Blocking RowsOfCubes(const Axes& s, int64_t c0) {
  const int64_t k1 = Up(s.w, c0), r1 = Up(s.h, c0);
  return {{s.n, r1, k1, c0, c0},
          [=](const Axes& i) { return (((i.n * r1 + i.h / c0) * k1 + i.w / c0) * c0 + i.h % c0) * c0 + i.w % c0; }};
}

std::optional<Blocking> BlockingOf(const DeviceLayout& layout, const Axes& s, int64_t c0) {
  const std::string& format = layout.format;
  const int64_t groups = std::max<int64_t>(layout.groups, 1);
  if (format == "NC1HWC0" || format == "NC1HWC0_C04") return Channels(s, c0, /*with_depth=*/false);
  if (format == "NDC1HWC0") return Channels(s, c0, /*with_depth=*/true);
  if ((format == "FRACTAL_Z" || format == "FRACTAL_Z_3D") && s.n % groups == 0) return Filter(s, c0, groups);
  if (format == "FRACTAL_Z_C04" && s.c <= 4) return FilterOfFour(s);
  if (format == "C1HWNCoC0") return Diagonal(s, c0);
  if (format == "FRACTAL_NZ") return ColumnsOfCubes(s, c0);
  if (format == "FRACTAL_ZZ") return RowsOfCubes(s, c0);
  return std::nullopt;
}

bool IsMatrix(std::string_view format) { return format == "FRACTAL_NZ" || format == "FRACTAL_ZZ"; }

// What the host's dimensions may stand for, the likeliest first.
std::vector<std::string_view> Readings(const DeviceLayout& layout, size_t rank) {
  if (IsMatrix(layout.format)) return {"NHW"};
  const bool volume = layout.format == "NDC1HWC0" || layout.format == "FRACTAL_Z_3D";
  std::vector<std::string_view> all = {"", "C", "N", "CH", "NC", "CHW", "NCH", "HWC", "NCHW", "NHWC", "HWCN"};
  if (volume) all = {"", "C", "NC", "NCDHW", "NDHWC", "DHWCN"};
  std::erase_if(all, [&](std::string_view reading) { return reading.size() != rank; });
  if (const auto stated = std::ranges::find(all, layout.host_format); stated != all.end()) return {*stated};
  return all;
}

// The last two dimensions, after the product of the others.
std::vector<int64_t> AsBatchOfMatrices(std::vector<int64_t> shape, size_t kept) {
  while (shape.size() <= kept) shape.insert(shape.begin(), 1);
  const auto rest = shape.end() - static_cast<ptrdiff_t>(kept);
  shape.front() = std::accumulate(shape.begin(), rest, int64_t{1}, std::multiplies());
  shape.erase(shape.begin() + 1, rest);
  return shape;
}

Bytes Gather(const Array& device, const Blocking& blocking, std::string_view reading, Axes sizes, uint64_t count) {
  const size_t width = ElementSize(device.dtype);
  Bytes host(count * width);
  Axes index = {0, 0, 0, 0, 0};
  for (size_t at = 0; at < host.size(); at += width) {
    std::memcpy(&host[at], &device.data.bytes[blocking.offset(index) * width], width);
    for (auto axis = reading.rbegin(); axis != reading.rend() && ++index[*axis] == sizes[*axis]; ++axis)
      index[*axis] = 0;
  }
  return host;
}

}  // namespace

bool IsBlocked(std::string_view format) {
  return format.starts_with("FRACTAL") || format.find("C0") != std::string_view::npos;
}

Result<Array> ToHostLayout(const Array& device, const DeviceLayout& layout) {
  if (!layout.host_shape) return Invalid("its shape on the host is not known");
  if (*layout.host_shape == device.shape) return device;  // Its writer has converted it.
  const std::optional<uint64_t> count =
      layout.host_shape->size() <= kMaxDimensions ? ElementCount(*layout.host_shape) : std::nullopt;
  if (count == 0) return Array::Make(device.dtype, *layout.host_shape, {});
  const int64_t c0 = device.shape.empty() ? 0 : device.shape.back();
  if (count && count <= ElementCount(device.shape) && c0 <= kLargestC0 && c0 > 0 && device.strides.empty()) {
    const bool matrix = IsMatrix(layout.format);
    const std::vector<int64_t> host = matrix ? AsBatchOfMatrices(*layout.host_shape, 2) : *layout.host_shape;
    const std::vector<int64_t> actual = matrix ? AsBatchOfMatrices(device.shape, 4) : device.shape;
    for (const std::string_view reading : Readings(layout, host.size())) {
      Axes sizes;
      for (size_t i = 0; i < host.size(); ++i) sizes[reading[i]] = host[i];
      const std::optional<Blocking> blocking = BlockingOf(layout, sizes, c0);
      if (blocking && blocking->device_shape == actual)
        return Array::Make(device.dtype, *layout.host_shape,
                           Blob::Own(Gather(device, *blocking, reading, sizes, *count)));
    }
  }
  return Invalid("no known rule takes {} to {}", FormatShape(device.shape), FormatShape(*layout.host_shape));
}

}  // namespace steptape::convert
