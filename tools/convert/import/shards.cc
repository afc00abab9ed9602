#include "tools/convert/import/shards.h"

#include <algorithm>

#include "core/errors.h"
#include "tools/convert/formats/checkpoints.h"

namespace steptape::convert {
namespace {

// The parts of model-00001-of-00003.
struct NumberedShard {
  std::string stem;
  std::string number;
  int64_t count;
};

std::optional<NumberedShard> ParseShardName(const std::string& name) {
  const size_t of = name.rfind("-of-");
  const std::optional<int64_t> count =
      of == std::string::npos || of == 0 ? std::nullopt : NumberAfter("-of-", name.substr(of));
  if (!count) return std::nullopt;
  const size_t dash = name.rfind('-', of - 1), first = dash == std::string::npos ? 0 : dash + 1;
  return NumberedShard{name.substr(0, dash), name.substr(first, of - first), *count};
}

Result<Shards> ReadIndex(const Path& file) {
  STEPTAPE_ASSIGN(const Blob contents, Blob::Read(file));
  return ParseSafetensorsIndex(contents.text());
}

void AddIndexesBeside(const std::vector<TensorFile>& files, std::vector<IndexFile>& indexes) {
  std::set<Path> folders, known;
  for (const IndexFile& index : indexes) known.insert(Absolute(index.path));
  for (const TensorFile& file : files) {
    const Path folder = file.path.has_parent_path() ? file.path.parent_path() : ".";
    if (!file.named || file.format != TensorFormat::kSafetensors || !folders.insert(folder).second) continue;
    for (const Path& other : FilesIn(folder)) {
      if (CheckpointOfIndex(other.filename().native()) && known.insert(Absolute(other)).second)
        indexes.push_back({other, file.name.parent_path() / other.filename()});
    }
  }
}

void ReportAbsentShard(const Path& shard, ImportJob& job) {
  std::error_code unreadable;
  job.Lose(shard, std::filesystem::exists(shard, unreadable)
                      ? "its checkpoint's index lists it, but it is not among the sources"
                      : "its checkpoint's index lists it, but it is missing");
}

// Without an index, the names say how many there should be.
void ReportGapInNumbers(const std::vector<const TensorFile*>& shards, ImportJob& job) {
  const TensorFile& file = *shards.front();
  const std::optional<NumberedShard> first = ParseShardName(file.name.stem());
  if (!first || std::ssize(shards) >= first->count) return;
  std::set<Path> present;
  for (const TensorFile* shard : shards) present.insert(shard->name.filename());
  const std::string name = file.name.filename();
  const size_t of = name.rfind("-of-"), digits = first->number.size();
  std::string missing = name;
  for (int64_t number = 1; present.contains(missing); ++number)
    missing =
        fmt::format("{}{:0{}}{}", name.substr(0, of - digits), number, std::max<size_t>(digits, 1), name.substr(of));
  job.Lose(file.path, fmt::format("only {} of its checkpoint's {} files are here. The first that is missing is {}",
                                  shards.size(), first->count, missing));
}

}  // namespace

void ApplyIndexes(std::vector<IndexFile> indexes, std::vector<TensorFile>& files, ImportJob& job) {
  const size_t in_sources = indexes.size();
  AddIndexesBeside(files, indexes);
  std::map<Path, size_t> places;
  for (size_t i = 0; i < files.size(); ++i) places.emplace(Absolute(files[i].path), i);
  for (size_t i = 0; i < indexes.size(); ++i) {
    const IndexFile& index = indexes[i];
    Result<Shards> shards = ReadIndex(index.path);
    if (!shards.ok()) {
      if (i < in_sources) job.Complain(index.path, shards.error().message);
      continue;
    }
    const auto checkpoint = std::make_shared<IndexedCheckpoint>(
        IndexedCheckpoint{CheckpointOfIndex(index.path.filename().native()).value_or("")});
    for (auto& [shard, tensors] : *shards) {
      const Path path = index.path.parent_path() / shard;
      // An index is data, so it brings in nothing from outside its folder.
      std::error_code unreadable;
      if (index.named && Path(shard).filename() == shard && std::filesystem::is_regular_file(path, unreadable) &&
          places.emplace(Absolute(path), files.size()).second)
        files.push_back({path, {}, TensorFormat::kSafetensors, /*named=*/true});
      const auto place = places.find(Absolute(path));
      if (place == places.end()) {
        checkpoint->missing.push_back(path);
        continue;
      }
      TensorFile& file = files[place->second];
      file.name = index.name.parent_path() / path.filename();
      file.checkpoint = checkpoint;
      file.listed = std::move(tensors);
    }
    // Then it has no step in which to say so.
    if (i < in_sources && !shards->empty() && checkpoint->missing.size() == shards->size())
      job.Complain(index.path,
                   fmt::format("none of the files that it lists is here, such as {}", shards->begin()->first));
  }
}

std::string StemOf(const TensorFile& file) {
  if (file.checkpoint != nullptr) return file.checkpoint->stem;
  const std::optional<NumberedShard> shard = ParseShardName(file.name.stem());
  return shard ? shard->stem : file.name.stem().native();
}

void ReportMissingShards(const std::vector<const TensorFile*>& files, ImportJob& job) {
  std::set<const IndexedCheckpoint*> reported;
  std::map<std::string, std::vector<const TensorFile*>> without_index;
  for (const TensorFile* file : files) {
    if (file->checkpoint == nullptr && IsCheckpoint(file->format)) without_index[StemOf(*file)].push_back(file);
    if (file->checkpoint == nullptr || !reported.insert(file->checkpoint.get()).second) continue;
    for (const Path& shard : file->checkpoint->missing) ReportAbsentShard(shard, job);
  }
  for (const auto& [stem, shards] : without_index) ReportGapInNumbers(shards, job);
}

}  // namespace steptape::convert
