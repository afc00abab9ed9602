#pragma once

#include <memory>
#include <optional>

#include "tools/convert/import/job.h"

namespace steptape::convert {

// A folder with a dump's files in it, and what its path says of them.
struct DumpFolder {
  Path path;
  std::vector<Path> only = {};  // The files that the user named, if they did not name the folder.
  Path run = {};                // It tells one dump from another.
  Path rank_folder = {};        // Where graphs/ and execution_order/ lie, if it is MindSpore's.
  uint32_t rank = 0;
  std::string started = {};  // GraphEngine has a folder for each start of a process.
  int64_t step = 0;
  std::string graph = {};
  bool constants = false;
};

enum class TensorFormat { kNpy, kNpz, kCkpt, kSafetensors };
inline bool IsCheckpoint(TensorFormat format) {
  return format == TensorFormat::kCkpt || format == TensorFormat::kSafetensors;
}

// A checkpoint whose files an index lists.
struct IndexedCheckpoint {
  std::string stem;
  std::vector<Path> missing = {};  // The files that the sources lack.
};

// A file of tensors that belongs to no dump.
struct TensorFile {
  Path path;
  Path name;  // From its source on.
  TensorFormat format;
  bool named = false;  // It is a source itself.
  std::shared_ptr<const IndexedCheckpoint> checkpoint = {};
  std::vector<std::string> listed = {};  // The tensors that the checkpoint's index says it has.
};

struct Survey {
  std::vector<DumpFolder> dump;
  std::vector<TensorFile> files;
};

// Walks the sources, and complains of the files that it does not know.
Result<Survey> SurveySources(const std::vector<std::string>& sources, ImportJob& job);

// The files in a folder that are not hidden, in natural order.
std::vector<Path> FilesIn(const Path& folder);

// Normal, and without a slash at its end.
Path Absolute(const Path& path);

// The number in a name like PREFIX12.
std::optional<int64_t> NumberAfter(std::string_view prefix, std::string_view name);

inline constexpr std::string_view kStatisticsFile = "statistic.csv";
inline constexpr std::string_view kMappingFile = "mapping.csv";

}  // namespace steptape::convert
