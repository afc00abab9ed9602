#pragma once

#include <list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "replayer/trace/attempt.h"
#include "replayer/trace/block_reader.h"
#include "replayer/trace/value_source.h"
#include "schema/journal.h"
#include "schema/ledger.h"

namespace steptape {

// The files of a trace. It keeps a few of them open, however many there are. Not thread-safe.
class TraceFiles {
 public:
  struct File {
    FileName name;
    uint64_t size = 0;
  };

  // Fails, saying what the path is instead, unless it is a directory or a packed file with a steps file in it.
  static Result<std::shared_ptr<TraceFiles>> Find(FileSystem& file_system, const std::string& directory);
  TraceFiles(std::shared_ptr<FileSystem> file_system, std::string directory)
      : file_system_(std::move(file_system)), directory_(std::move(directory)) {}
  // Sees the files as they are now.
  Status Refresh();

  const std::string& directory() const { return directory_; }
  // By rank, attempt and segment.
  const std::vector<File>& files() const { return files_; }
  // Of those, and of the ledgers.
  uint64_t bytes() const { return bytes_; }
  std::span<const File> FilesOf(uint32_t rank) const;
  std::vector<uint32_t> ranks() const;
  // The rank asked for, or the lowest. Fails if there is no such rank.
  Result<uint32_t> ChooseRank(std::optional<uint32_t> rank) const;
  std::string PathOf(std::string_view name) const { return directory_ + "/" + std::string(name); }
  std::string PathOf(const FileName& name) const { return PathOf(Format(name)); }

  // A file that does not exist is kNotRecorded: the ring may remove one at any time.
  Result<std::shared_ptr<const FrameReader>> Open(const FileName& name);
  Result<Bytes> ReadBlock(const SegmentId& segment, const BlockRef& ref);
  // As the ledger has it now. False if that cannot be read.
  bool WasEvicted(const FileName& name);

  // May be null.
  ValueSource* value_source() const { return value_source_.get(); }
  void set_value_source(std::shared_ptr<ValueSource> source) { value_source_ = std::move(source); }

  // These three ask the disk each time.
  RunState StateUnlessClosed(uint32_t rank, uint32_t attempt) const;
  Result<Ledger> ReadLedger(uint32_t rank) const;
  Result<Bytes> ReadJournal(uint32_t rank, uint32_t attempt) const;

 private:
  static constexpr size_t kMostOpen = 8;

  std::shared_ptr<FileSystem> file_system_;
  std::shared_ptr<ValueSource> value_source_;
  std::string directory_;
  std::vector<File> files_;
  uint64_t bytes_ = 0;
  std::list<std::pair<FileName, std::shared_ptr<const FrameReader>>> open_;  // Most recently used first.
  BlockReader blocks_;
  std::map<uint32_t, Ledger> ledgers_;  // A cache: what has been evicted stays so.
};

}  // namespace steptape
