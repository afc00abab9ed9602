#pragma once

#include "tools/convert/import/survey.h"

// Says which files are one checkpoint, by its index or else by names like model-00001-of-00003.
namespace steptape::convert {

// Such as model.safetensors.index.json.
struct IndexFile {
  Path path;
  Path name;           // From its source on.
  bool named = false;  // It is a source itself.
};

// Ties each file to the index that lists it: one of `indexes`, or one beside a file that the user named. A named index
// adds its shards to `files`.
void ApplyIndexes(std::vector<IndexFile> indexes, std::vector<TensorFile>& files, ImportJob& job);

// The name that the files of one checkpoint share, or else the file's own without its extension.
std::string StemOf(const TensorFile& file);

// For the files of one step.
void ReportMissingShards(const std::vector<const TensorFile*>& files, ImportJob& job);

}  // namespace steptape::convert
