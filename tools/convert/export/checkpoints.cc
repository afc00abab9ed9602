#include "tools/convert/formats/checkpoints.h"

#include <algorithm>
#include <set>

#include "core/errors.h"
#include "core/text.h"
#include "schema/limits.h"
#include "tools/convert/export/exporter.h"
#include "tools/convert/formats/naming.h"

namespace steptape::convert {
namespace {

// What a model loads: its parameters and buffers.
bool IsOfModel(const Tensor& tensor) {
  const Node& node = tensor.node();
  return node.kind == Kind::kParameter ||
         (node.kind == Kind::kState && node.phase != Phase::kOptimizer && node.type != kConstantType);
}

struct Named {
  std::string name;
  Tensor tensor;
};

class CheckpointExporter : public Exporter {
 public:
  using Write = Status (*)(std::vector<Named>&, OutputFile&);
  CheckpointExporter(ExportJob& job, bool (*fits)(DType), Write write) : job_(job), fits_(fits), write_(write) {}

  Status Add(const Step& step) override {
    std::vector<Named> named;
    for (const Tensor& tensor : job_.Pick(step, IsOfModel)) {
      if (!fits_(tensor.row().dtype)) {
        job_.LeaveOut(tensor, fmt::format("the format has no {}", Name(tensor.row().dtype)));
      } else if (job_.CanRead(tensor)) {
        named.push_back({NameWithLaterCall(tensor), tensor});
      }
    }
    job_.report().count = named.size();
    OutputFile file(job_.output());
    STEPTAPE_TRY(write_(named, file));
    return file.Close();
  }

 private:
  ExportJob& job_;
  bool (*fits_)(DType);
  Write write_;
};

Status WriteSafetensors(std::vector<Named>& all, OutputFile& file) {
  // The widest go first, so that each is aligned.
  std::ranges::stable_sort(all, std::greater(), [](const Named& each) { return ElementSize(each.tensor.row().dtype); });
  std::vector<SafetensorsEntry> entries;
  std::set<std::string> taken = {"__metadata__"};
  for (const auto& [name, tensor] : all) {
    std::string unique = name;
    while (!taken.insert(unique).second) unique += '~';
    entries.push_back({unique, tensor.row().dtype, {tensor.shape().begin(), tensor.shape().end()}});
  }
  file.Write(SafetensorsHeader(entries));
  for (const Named& each : all) STEPTAPE_TRY(WriteValues(each.tensor, file));
  return {};
}

Status WriteCkpt(std::vector<Named>& all, OutputFile& file) {
  static_assert(kCkptSliceBytes % kValueBlockBytes == 0);
  for (const auto& [name, tensor] : all) {
    for (uint64_t block = 0; block < std::max<uint64_t>(tensor.block_count(), 1); ++block) {
      const uint64_t done = block * kValueBlockBytes;
      if (done % kCkptSliceBytes == 0)
        file.Write(CkptEntryHeader(name, tensor.row().dtype, tensor.shape(),
                                   std::min(kCkptSliceBytes, tensor.byte_size() - done)));
      STEPTAPE_ASSIGN(const Bytes bytes, tensor.byte_size() > 0 ? tensor.ReadBlock(block) : Bytes());
      file.Write(bytes);
    }
  }
  return {};
}

}  // namespace

std::unique_ptr<Exporter> MakeSafetensorsExporter(ExportJob& job) {
  return std::make_unique<CheckpointExporter>(job, FitsSafetensors, WriteSafetensors);
}

std::unique_ptr<Exporter> MakeCkptExporter(ExportJob& job) {
  return std::make_unique<CheckpointExporter>(job, FitsCkpt, WriteCkpt);
}

}  // namespace steptape::convert
