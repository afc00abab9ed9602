// A folder as MindSpore 2.2 dumps it, which is the last form that its offline debugger reads.
#include <fmt/format.h>

#include <algorithm>
#include <protozero/pbf_writer.hpp>

#include "core/errors.h"
#include "replayer/debugger/graph_messages.h"
#include "replayer/debugger/wire_names.h"
#include "tools/convert/export/exporter.h"
#include "tools/convert/formats/dump_name.h"

namespace steptape::convert {
namespace {

constexpr std::string_view kNet = "Net";
constexpr std::string_view kStatisticsHeader =
    "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,Avg Value,"
    "L2Norm Value,Count,Negative Zero Count,Positive Zero Count,NaN Count,Negative Inf Count,Positive Inf Count,"
    "Zero Count\n";

Status WriteFile(const std::filesystem::path& path, std::string_view contents) {
  OutputFile file(path);
  file.Write(contents);
  return file.Close();
}

std::string AsModel(const std::string& graph) {
  std::string model;
  protozero::pbf_writer writer(model);
  writer.add_int64(1, 1);
  writer.add_message(4, graph);
  return model;
}

std::string StatisticsCells(const Tensor& tensor) {
  const Summary& s = *tensor.summary();
  const auto count = [&](uint64_t number, Summary::Unknown unless) {
    return s.lacks(unless) ? "" : std::to_string(number);
  };
  const auto sign = [&](uint64_t number) { return count(number, Summary::kSignCounts); };
  return fmt::format("{},{},\"({})\",{},{},{},{},{},{},{},{},{},{},{}", tensor.byte_size(), Name(tensor.row().dtype),
                     fmt::join(tensor.shape(), ","), NumberOrBlank(s.max), NumberOrBlank(s.min), NumberOrBlank(s.mean),
                     NumberOrBlank(s.l2()), s.count, sign(s.negative), sign(s.positive()), NonFiniteCount(s, s.nan),
                     NonFiniteCount(s, s.negative_inf), NonFiniteCount(s, s.positive_inf), sign(s.zero));
}

class DumpExporter : public Exporter {
 public:
  explicit DumpExporter(ExportJob& job) : job_(job) {}

  Status BeginRank(Trace& trace) override {
    folder_ = job_.output() / fmt::format("rank_{}", trace.rank());
    wire_.emplace(trace, Naming::kForDump);
    graphs_ = GraphNames(*wire_);
    iterations_.assign(graphs_.size(), "");
    const std::vector<std::string> described = DescribeGraphs(*wire_, /*old_server=*/false);
    for (size_t i = 0; i < graphs_.size(); ++i) {
      std::string order = "NodeExecutionOrder-FullNameWithScope\n";
      for (const WireNode& wire : wire_->nodes())
        order += !wire.is_parameter() && wire.graph == graphs_[i] ? wire.name + "\n" : "";
      STEPTAPE_TRY(WriteFile(folder_ / fmt::format("execution_order/ms_execution_order_graph_{}.csv", i), order));
      STEPTAPE_TRY(
          WriteFile(folder_ / fmt::format("graphs/ms_output_trace_code_graph_{}.pb", i), AsModel(described[i])));
    }
    STEPTAPE_TRY(
        WriteFile(folder_ / ".dump_metadata/config.json", R"({"device_target": "GPU", "ms_version": "2.2.14"})"));
    return WriteFile(
        folder_ / ".dump_metadata/data_dump.json",
        fmt::format(
            R"({{"common_dump_settings": {{"dump_mode": 0, "path": "", "net_name": "{}", "iteration": "all", )"
            R"("saved_data": "full", "input_output": 2, "kernels": [], "support_device": [0], "op_debug_mode": 0}}, )"
            R"("e2e_dump_settings": {{"enable": true, "trans_flag": true}}}})",
            kNet));
  }

  // Kept values become files. Every summary becomes a row of statistics.
  Status Add(const Step& step) override {
    if (step.number == kInitialStep) return {};
    std::map<size_t, std::string> statistics;
    for (const Tensor& tensor : job_.Pick(step, AnyTensor)) {
      const std::optional<uint32_t> index = wire_->IndexOf(tensor.entry());
      if (job_.has_patterns() && tensor.summary() == nullptr) job_.LeaveOut(tensor, tensor.WhyNotRecorded());
      if (!index || tensor.summary() == nullptr) continue;
      const WireNode& wire = wire_->nodes()[*index];
      const size_t graph = wire.is_parameter() ? 0 : std::ranges::find(graphs_, wire.graph) - graphs_.begin();
      const std::string type = wire.is_parameter() ? "Parameter" : Flattened(PlainName(WireOpType(wire.node)));
      const std::string leaf = wire.name.substr(wire.name.rfind('/') + 1);
      const int64_t task = std::max<int64_t>(tensor.node().task, 0), stream = std::max(tensor.node().stream, 0);
      const int64_t time_us = std::max<int64_t>(step.facts.begin_ns / 1000, 0) + tensor.entry().position;
      statistics[graph] += fmt::format("{},{},{},{},{},output,{},{}\n", type, leaf, task, stream, time_us,
                                       tensor.slot(), StatisticsCells(tensor));
      ++job_.report().count;
      if ((!job_.has_patterns() && !tensor.has_values()) || tensor.byte_size() == 0 || !job_.CanRead(tensor)) continue;
      const std::string file =
          fmt::format("{}.{}.{}.{}.{}.output.{}.DefaultFormat.npy", type, leaf, task, stream, time_us, tensor.slot());
      STEPTAPE_TRY(WriteNpy(tensor, FolderOf(graph, step) / file));
    }
    for (const auto& [graph, rows] : statistics) {
      STEPTAPE_TRY(WriteFile(FolderOf(graph, step) / "statistic.csv", std::string(kStatisticsHeader) + rows));
      iterations_[graph] += fmt::format("{}\n", step.number);
    }
    return {};
  }

  Status EndRank() override {
    for (size_t i = 0; i < graphs_.size(); ++i)
      STEPTAPE_TRY(WriteFile(folder_ / fmt::format("execution_order/ms_global_execution_order_graph_{}.csv", i),
                             iterations_[i]));
    return {};
  }

 private:
  std::filesystem::path FolderOf(size_t graph, const Step& step) const {
    return folder_ / fmt::format("{}/{}/{}", kNet, graph, step.number);
  }

  ExportJob& job_;
  std::filesystem::path folder_;
  std::optional<WireGraph> wire_;
  std::vector<std::string> graphs_;
  std::vector<std::string> iterations_;  // Of each graph, one a line.
};

}  // namespace

std::unique_ptr<Exporter> MakeDumpExporter(ExportJob& job) { return std::make_unique<DumpExporter>(job); }

}  // namespace steptape::convert
