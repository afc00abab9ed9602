#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "steptape/recorder.h"
#include "tools/convert/import/import.h"

namespace steptape::convert {

using Path = std::filesystem::path;

// What all parts of one import report to.
class ImportJob {
 public:
  ImportJob(const ImportOptions& options, std::string directory)
      : options_(options), directory_(std::move(directory)) {}

  // A file is named once, with its first cause.
  void Complain(const Path& file, const std::string& cause);
  // The same, for a file that held tensors. MarkLosses then says so in their step.
  void Lose(const Path& file, const std::string& cause);
  bool has_losses() const { return !losses_.empty(); }
  void MarkLosses(Recorder& recorder);
  // Of the notes on one topic, the first is kept, and the others are counted.
  void Note(const std::string& topic, const std::string& sentence);

  void Expect(uint64_t files) { files_ += files; }
  void Advance();

  // For one attempt of one rank. Its faults go to the list of problems, but for those that Close returns.
  Result<Recorder> OpenRecorder(uint32_t rank, int64_t first_step, Tags environment);
  Status Close(Recorder& recorder, uint32_t rank);
  Recorder::Step BeginStep(Recorder& recorder, StepOptions options);

  ImportReport& report() { return report_; }
  ImportReport Finish() &&;

 private:
  const ImportOptions& options_;
  std::string directory_;
  ImportReport report_;
  std::set<Path> named_;
  std::vector<std::string> losses_;
  std::set<std::string> marked_;
  std::map<std::string, std::pair<std::string, uint64_t>> notes_;
  std::map<uint32_t, std::set<int64_t>> steps_;  // By rank.
  uint32_t rank_ = 0;
  std::set<uint32_t> ranks_;
  uint64_t files_ = 0;
  uint64_t files_done_ = 0;
};

}  // namespace steptape::convert
