#include "tools/convert/formats/checkpoints.h"

#include <algorithm>
#include <map>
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

// The names under which a PyTorch model's state_dict has its tensors. Other traces say nothing of that.
class StateDictKeys {
 public:
  StateDictKeys() = default;
  explicit StateDictKeys(const KeyValues& environment) {
    for (const auto& [key, list] : environment) {
      for (const std::string_view item : Split(list, ",")) {
        const std::vector<std::string_view> names = Split(Trim(item), "=");
        if (key == "torch.tied" && names.size() == 2) aliases_.emplace(names[1], names[0]);
        if (key == "torch.non_persistent") non_persistent_.emplace(Trim(item));
      }
    }
  }

  std::vector<std::string> Of(const Tensor& tensor) const {
    std::vector<std::string> keys;
    if (!non_persistent_.contains(tensor.name())) keys.push_back(NameWithLaterCall(tensor));
    if (tensor.entry().call > 0) return keys;
    for (auto [alias, end] = aliases_.equal_range(tensor.name()); alias != end; ++alias) {
      // One that shares only its memory is recorded too, and may have another shape.
      if (tensor.step().layout->Calls(alias->second).empty()) keys.push_back(alias->second);
    }
    return keys;
  }

 private:
  std::multimap<std::string, std::string> aliases_;  // By the name that is recorded.
  std::set<std::string> non_persistent_;
};

class CheckpointExporter : public Exporter {
 public:
  using Write = Status (*)(std::vector<Named>&, OutputFile&);
  CheckpointExporter(ExportJob& job, bool (*fits)(DType), Write write) : job_(job), fits_(fits), write_(write) {}

  Status BeginRank(Trace& trace) override {
    trace_ = &trace;
    return {};
  }

  Status Add(const Step& step) override {
    const SegmentInfo* info = job_.has_patterns() ? nullptr : trace_->InfoOf(step);
    const StateDictKeys state_dict = info != nullptr ? StateDictKeys(info->environment) : StateDictKeys();
    std::vector<Named> named;
    for (const Tensor& tensor : job_.Pick(step, IsOfModel)) {
      const std::vector<std::string> keys = state_dict.Of(tensor);
      if (keys.empty()) continue;
      if (tensor.summary() != nullptr && !fits_(tensor.row().dtype)) {
        job_.LeaveOut(tensor, fmt::format("the format has no {}", Name(tensor.row().dtype)));
      } else if (job_.CanRead(tensor)) {
        for (const std::string& key : keys) named.push_back({key, tensor});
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
  const Trace* trace_ = nullptr;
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
