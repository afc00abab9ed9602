#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "replayer/trace/trace.h"
#include "tools/convert/export/export.h"
#include "tools/convert/output_file.h"

namespace steptape::convert {

// What an exporter is given, and reports to.
class ExportJob {
 public:
  ExportJob(std::string trace, const ExportOptions& options, std::vector<Selector> patterns,
            std::filesystem::path output)
      : trace_(std::move(trace)), options_(options), patterns_(std::move(patterns)), output_(std::move(output)) {}

  const std::string& trace() const { return trace_; }
  const ExportOptions& options() const { return options_; }
  const std::filesystem::path& output() const { return output_; }
  ExportReport& report() { return report_; }

  // The step's tensors that the user's patterns pick, or without any those that `by_default` does.
  std::vector<Tensor> Pick(const Step& step, bool (*by_default)(const Tensor&)) const;
  bool has_patterns() const { return !patterns_.empty(); }

  // Of the tensors that are left out for one reason, the first is named and the others are counted.
  void LeaveOut(const Tensor& tensor, const std::string& why);
  // Reads it through, because a file cannot take back what it has been given. If that fails it is left out.
  bool CanRead(const Tensor& tensor);
  ExportReport Finish() &&;

 private:
  std::string trace_;
  const ExportOptions& options_;
  std::vector<Selector> patterns_;
  std::filesystem::path output_;
  ExportReport report_;
  std::map<std::string, std::pair<std::string, uint64_t>> left_out_;
};

// One format. It gets each rank in turn, and that rank's steps in order.
class Exporter {
 public:
  virtual ~Exporter() = default;
  virtual Status BeginRank(Trace& /*trace*/) { return {}; }
  virtual Status Add(const Step& step) = 0;
  virtual Status EndRank() { return {}; }
  virtual Status Finish() { return {}; }
};

using MakeExporter = std::unique_ptr<Exporter> (*)(ExportJob&);
std::unique_ptr<Exporter> MakeSafetensorsExporter(ExportJob& job);
std::unique_ptr<Exporter> MakeCkptExporter(ExportJob& job);
std::unique_ptr<Exporter> MakeNpyExporter(ExportJob& job);
std::unique_ptr<Exporter> MakeCsvExporter(ExportJob& job);
std::unique_ptr<Exporter> MakeTensorBoardExporter(ExportJob& job);
std::unique_ptr<Exporter> MakePerfettoExporter(ExportJob& job);
std::unique_ptr<Exporter> MakeDumpExporter(ExportJob& job);

inline bool AnyTensor(const Tensor& tensor) { return tensor.node().kind != Kind::kBefore; }
// NAME, and for a repeat within its step NAME#CALL.
std::string NameWithLaterCall(const Tensor& tensor);
Status WriteValues(const Tensor& tensor, OutputFile& file);
// What NumPy has no dtype for is widened to float32. Packed numbers get a last dimension of 2.
Status StreamNpy(const Tensor& tensor, const std::function<Status(ByteSpan)>& write);
Status WriteNpy(const Tensor& tensor, const std::filesystem::path& path);
// With all the digits that it has, or "" for NaN.
std::string NumberOrBlank(double number);
// One of the summary's counts of NaN and Inf. If they were not counted, that is 1 for some, and "" for not known.
std::string NonFiniteCount(const Summary& summary, uint64_t count);

}  // namespace steptape::convert
