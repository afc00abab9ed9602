#include <set>

#include "core/errors.h"
#include "core/text.h"
#include "tools/convert/export/exporter.h"
#include "tools/convert/formats/csv.h"
#include "tools/convert/formats/file_name.h"

namespace steptape::convert {
namespace {

// [rank_R/]step_N/NAME.npy, and a table that says which is which.
class NpyExporter : public Exporter {
 public:
  explicit NpyExporter(ExportJob& job) : job_(job), index_(job.output() / kIndexFile) {
    index_.Write("file,rank,step,tensor,call,kind,dtype\n");
  }

  Status Add(const Step& step) override {
    const std::string rank = job_.report().ranks.size() > 1 ? fmt::format("rank_{}/", step.segment.rank) : "";
    std::set<std::string> taken;  // Some file systems ignore case.
    for (const Tensor& tensor : job_.Pick(step, [](const Tensor& any) { return AnyTensor(any) && any.has_values(); })) {
      if (!job_.CanRead(tensor)) continue;
      std::string stem = SafeFileName(NameWithLaterCall(tensor));
      while (!taken.insert(Lowercase(stem)).second) stem += '~';
      const std::string file = fmt::format("{}step_{}/{}.npy", rank, FormatStep(step.number), stem);
      STEPTAPE_TRY(WriteNpy(tensor, job_.output() / file));
      index_.Write(fmt::format("{},{},{},{},{},{},{}\n", file, step.segment.rank, FormatStep(step.number),
                               CsvText(tensor.name()), tensor.entry().call, Name(tensor.node().kind),
                               Name(tensor.row().dtype)));
      ++job_.report().count;
    }
    return index_.status();
  }

  Status Finish() override { return index_.Close(); }

 private:
  ExportJob& job_;
  OutputFile index_;
};

}  // namespace

std::unique_ptr<Exporter> MakeNpyExporter(ExportJob& job) { return std::make_unique<NpyExporter>(job); }

}  // namespace steptape::convert
