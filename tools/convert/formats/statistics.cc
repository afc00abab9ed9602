#include "tools/convert/formats/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "core/errors.h"
#include "core/hash.h"
#include "core/strided.h"
#include "core/text.h"
#include "tools/convert/formats/csv.h"

namespace steptape::convert {
namespace {

constexpr double kNan = Summary::kNothing;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr uint64_t kMostInOneChunk = 10'000;

using Columns = std::map<std::string, size_t, std::less<>>;

// A row's cells by the names of their columns.
class Row {
 public:
  Row(const Columns& columns, const std::vector<std::string>& cells) : columns_(columns), cells_(cells) {}

  std::string_view Text(std::string_view column) const {
    const auto found = columns_.find(column);
    return found == columns_.end() || found->second >= cells_.size() ? "" : std::string_view(cells_[found->second]);
  }

  // Nothing for a cell like "N/A".
  std::optional<double> Number(std::string_view column) const {
    std::string text = Lowercase(Text(column));
    if (text == "true" || text == "false") return text == "true" ? 1 : 0;
    if (text.ends_with("nan")) return kNan;
    if (text == "inf" || text == "+inf" || text == "-inf") return text[0] == '-' ? -kInfinity : kInfinity;
    std::ranges::replace(text, ',', '.');
    return ParseNumber(text);
  }

  // A spreadsheet may have rounded it to 1.7E+15.
  std::optional<int64_t> Natural(std::string_view column, double limit = 0x1p53) const {
    const double number = Number(column).value_or(-1);
    return number >= 0 && number <= limit ? std::optional(static_cast<int64_t>(number)) : std::nullopt;
  }

 private:
  const Columns& columns_;
  const std::vector<std::string>& cells_;
};

// "(2,3)", "[2, 3]" or "2x3". A spreadsheet turns "(5)" into -5.
std::optional<std::vector<int64_t>> ParseShape(std::string_view text) {
  std::vector<int64_t> shape;
  for (const std::string_view piece : Split(text, "()[],;x- ")) {
    const std::optional<int64_t> size = ParseInteger(piece);
    if (!size && !piece.empty()) return std::nullopt;
    if (size) shape.push_back(*size);
  }
  return shape.size() <= kMaxDimensions && ElementCount(shape) ? std::optional(shape) : std::nullopt;
}

// False if nothing says whether the tensor is finite.
bool ReadNonFinite(const Row& row, Summary& s) {
  const auto nan = row.Natural("nan count"), positive = row.Natural("positive inf count"),
             negative = row.Natural("negative inf count");
  const auto max = row.Number("max value"), min = row.Number("min value"), mean = row.Number("avg value"),
             l2 = row.Number("l2norm value");
  if (nan && positive && negative) {
    std::tie(s.nan, s.positive_inf, s.negative_inf) = std::tuple(*nan, *positive, *negative);
    return true;
  }
  const auto any = [&](auto is) {
    return std::ranges::any_of(std::array{max, min, mean, l2}, [&](auto x) { return x && is(*x); });
  };
  s.negative_inf = negative.value_or(min == -kInfinity || max == -kInfinity || mean == -kInfinity ? 1 : 0);
  s.positive_inf = positive.value_or(max == kInfinity || min == kInfinity || mean == kInfinity ? 1 : 0);
  // Infinities of both signs make the mean NaN too.
  const bool explained =
      s.inf() > 0 && max && min && !std::isnan(*max) && !std::isnan(*min) && !(l2 && std::isnan(*l2));
  s.nan = nan.value_or(any([](double x) { return std::isnan(x); }) && !explained ? 1 : 0);
  if (s.nan + s.inf() == 0 && l2 == kInfinity && !(max && min)) s.positive_inf = 1;
  if (s.count == 1 && s.nan > 0) s.positive_inf = s.negative_inf = 0;
  if (s.nan + s.inf() > 0 && s.count > 1) s.unknown |= Summary::kNonFiniteCounts;
  return s.nan + s.inf() > 0 || (max && min) || mean || l2;
}

void ReadMoments(const Row& row, bool trust_mean, Summary& s) {
  const auto finite = [&](std::string_view column) {
    const double value = row.Number(column).value_or(kNan);
    return std::isfinite(value) && s.finite() > 0 ? value : kNan;
  };
  s.min = finite("min value");
  s.max = finite("max value");
  s.mean = trust_mean ? finite("avg value") : kNan;
  s.stated_l2 = static_cast<float>(std::min<double>(finite("l2norm value"), std::numeric_limits<float>::max()));
  if (s.min == s.max) {
    s.mean = s.min;
    s.deviation = 0;
  }
  if (s.min >= 0 || s.max <= 0) s.abs_mean = std::abs(s.mean);
}

void ReadSigns(const Row& row, Summary& s) {
  // "Negative zero" means below zero.
  const auto zero = row.Natural("zero count"), negative = row.Natural("negative zero count");
  if (zero && negative && s.all_finite()) {
    std::tie(s.zero, s.negative) = std::pair(*zero, *negative);
  } else if (s.all_finite() && (s.min > 0 || s.max < 0 || (s.min == 0 && s.max == 0))) {
    s.negative = s.max < 0 ? s.count : 0;
    s.zero = s.max == 0 ? s.count : 0;
  } else if (s.finite() > 0) {
    s.unknown |= Summary::kSignCounts;
  }
}

void ReadFingerprint(const Row& row, Summary& s) {
  const bool by_sha1 = row.Text("md5").empty();
  std::string stated = Lowercase(row.Text(by_sha1 ? "sha1" : "md5"));
  const bool has_checksum = stated.size() >= 16;
  if (!has_checksum)
    stated = fmt::format("{} {} {} {} {} {} {}", s.min, s.max, s.mean, s.stated_l2, s.nan, s.inf(), s.zero);
  s.unknown |= Summary::kFingerprint | (has_checksum ? 0 : Summary::kChecksum);
  s.fingerprint = Checksum(BytesOfText(stated)) << 1 | (by_sha1 ? 1 : 0);
}

Result<StatedTensor> ParseRow(const Row& row, bool trust_means) {
  const std::string io = Lowercase(row.Text("io"));
  const std::optional<int64_t> slot = row.Natural("slot", kMostSlots - 1);
  const std::optional<std::vector<int64_t>> shape = ParseShape(row.Text("shape"));
  if (io != "input" && io != "output") return Invalid("it is neither an input nor an output");
  if (!slot || !shape) return Invalid("it has no {}", slot ? "shape" : "slot");
  for (const std::string_view column : {"max value", "min value", "avg value", "l2norm value"}) {
    const std::string text = Lowercase(row.Text(column));
    if (!row.Number(column) && !text.empty() && text != "n/a" && text != "null") {
      return Invalid("its {} is '{:.40}'. Save numbers plainly, as in -1234.5", column, ValidUtf8(row.Text(column)));
    }
  }
  StatedTensor stated = {{.form = DumpName::Form::kStatistics,
                          .type = ValidUtf8(row.Text("op type")),
                          .op = ValidUtf8(row.Text("op name")),
                          .stream = static_cast<int32_t>(row.Natural("stream id", 0x7fffffff).value_or(kNoId)),
                          .task = row.Natural("task id").value_or(kNoId),
                          .time_us = row.Natural("timestamp").value_or(0),
                          .is_input = io == "input",
                          .slot = static_cast<uint32_t>(*slot),
                          .format = ValidUtf8(row.Text("format")),
                          .dtype = DTypeSpelled(row.Text("data type")),
                          .shape = *shape},
                         {},
                         {}};
  Summary& s = stated.summary;
  s.count = ElementCount(*shape).value_or(0) * NumbersPerElement(stated.name.dtype);
  if (stated.name.dtype == DType::kUnknown) {
    stated.skipped = fmt::format("its dtype is {:.20}", ValidUtf8(row.Text("data type")));
  } else if (s.count > 0 && !ReadNonFinite(row, s)) {
    stated.skipped = "its dump's statistics do not show whether it is finite";
  } else if (s.count > 0) {
    if (s.nan + s.inf() > s.count) return Invalid("its counts exceed its shape");
    ReadMoments(row, trust_means || s.count <= kMostInOneChunk, s);
    ReadSigns(row, s);
    if (s.zero + s.negative > s.finite()) return Invalid("its counts exceed its shape");
    ReadFingerprint(row, s);
  }
  return stated;
}

}  // namespace

Result<Statistics> ParseStatistics(std::string_view contents, bool trust_means) {
  STEPTAPE_ASSIGN(const CsvTable table, ParseCsv(contents));
  if (table.rows.empty()) return Invalid("it is empty");
  const std::vector<std::string>& header = table.rows.front().cells;
  Columns columns;
  size_t width = 0;
  for (size_t i = 0; i < header.size(); ++i) {
    const std::string name = Lowercase(header[i]);
    if (name == "input/output") trust_means = true;  // Those are a device's, or msprobe's.
    if (!name.empty()) width = i + 1;
    if (!name.empty()) columns.emplace(name == "input/output" ? "io" : name == "index" ? "slot" : name, i);
  }
  for (const std::string_view needed : {"IO", "Slot", "Data Type", "Shape"}) {
    if (!columns.contains(Lowercase(needed))) return Invalid("it has no column '{}'", needed);
  }
  Statistics statistics;
  for (auto row = table.rows.begin() + 1; row != table.rows.end(); ++row) {
    if (row->cells == header) continue;  // A folder that was dumped into twice.
    Result<StatedTensor> stated =
        row->cells.size() < width ? Invalid("it is cut short") : ParseRow({columns, row->cells}, trust_means);
    if (stated.ok()) {
      statistics.tensors.push_back(*std::move(stated));
    } else if (statistics.damage.ok()) {
      statistics.damage = Within(fmt::format("line {}", row->line), stated.error());
    }
  }
  return statistics;
}

}  // namespace steptape::convert
