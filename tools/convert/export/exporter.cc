#include "tools/convert/export/exporter.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "core/numbers.h"
#include "core/text.h"
#include "replayer/trace/number_stream.h"
#include "tools/convert/formats/npy.h"

namespace steptape::convert {

std::vector<Tensor> ExportJob::Pick(const Step& step, bool (*by_default)(const Tensor&)) const {
  std::vector<Tensor> picked;
  for (const Entry& entry : step.layout->entries()) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      const auto matches = [&](const Selector& pattern) {
        return pattern.Matches(entry.node->name, slot, entry.node->kind);
      };
      const Tensor tensor(step, entry, slot);
      if (has_patterns() ? std::ranges::any_of(patterns_, matches) : by_default(tensor)) picked.push_back(tensor);
    }
  }
  return picked;
}

void ExportJob::LeaveOut(const Tensor& tensor, const std::string& why) {
  const auto [entry, added] = left_out_.try_emplace(why);
  if (added) entry->second.first = fmt::format("{} in step {}", tensor.name(), FormatStep(tensor.step().number));
  ++entry->second.second;
}

bool ExportJob::CanRead(const Tensor& tensor) {
  if (!tensor.has_values()) {
    LeaveOut(tensor, tensor.WhyNotRecorded());
    return false;
  }
  for (uint64_t i = 0; i < tensor.block_count(); ++i) {
    if (const Result<Bytes> block = tensor.ReadBlock(i); !block.ok()) {
      LeaveOut(tensor, block.error().message);
      return false;
    }
  }
  return true;
}

ExportReport ExportJob::Finish() && {
  for (const auto& [why, first_and_count] : left_out_) {
    const auto& [first, count] = first_and_count;
    report_.not_recorded.push_back(
        fmt::format("{}{}: {}", first, count > 1 ? ", and " + Counted(count - 1, "other tensor") : "", why));
  }
  return std::move(report_);
}

std::string NameWithLaterCall(const Tensor& tensor) {
  return tensor.entry().call > 0 ? fmt::format("{}#{}", tensor.name(), tensor.entry().call) : tensor.name();
}

Status WriteValues(const Tensor& tensor, OutputFile& file) {
  for (uint64_t i = 0; i < tensor.block_count() && file.status().ok(); ++i) {
    STEPTAPE_ASSIGN(const Bytes block, tensor.ReadBlock(i));
    file.Write(block);
  }
  return file.status();
}

Status StreamNpy(const Tensor& tensor, const std::function<Status(ByteSpan)>& write) {
  const DType dtype = NpyDType(tensor.row().dtype);
  std::vector<int64_t> shape(tensor.shape().begin(), tensor.shape().end());
  if (IsPacked(tensor.row().dtype)) shape.push_back(2);
  STEPTAPE_TRY(write(BytesOfText(NpyHeader(dtype, shape))));
  if (dtype == tensor.row().dtype) {
    for (uint64_t i = 0; i < tensor.block_count(); ++i) {
      STEPTAPE_ASSIGN(const Bytes block, tensor.ReadBlock(i));
      STEPTAPE_TRY(write(block));
    }
    return {};
  }
  NumberStream numbers(tensor);
  for (Bytes widened;;) {
    STEPTAPE_ASSIGN(const std::span<const double> piece, numbers.Next());
    if (piece.empty()) return {};
    FromDoubles(piece, dtype, widened);
    STEPTAPE_TRY(write(widened));
  }
}

Status WriteNpy(const Tensor& tensor, const std::filesystem::path& path) {
  OutputFile file(path);
  const auto write = [&](ByteSpan bytes) {
    file.Write(bytes);
    return file.status();
  };
  STEPTAPE_TRY(StreamNpy(tensor, write));
  return file.Close();
}

std::string NumberOrBlank(double number) { return std::isnan(number) ? "" : fmt::format("{}", number); }

std::string NonFiniteCount(const Summary& summary, uint64_t count) {
  return count == 0 && summary.lacks(Summary::kNonFiniteCounts) ? "" : std::to_string(count);
}

}  // namespace steptape::convert
