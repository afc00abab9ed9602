#pragma once

#include <list>
#include <memory>
#include <set>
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

  // The path is a directory or a packed file with a steps file in it. The ranks of one run may also lie in several
  // folders: then it is their parent or grandparent, or their paths joined by ':'. Otherwise it fails, saying what the
  // path is instead.
  static Result<std::shared_ptr<TraceFiles>> Find(FileSystem& file_system, const std::string& directory);
  TraceFiles(std::shared_ptr<FileSystem> file_system, std::string directory)
      : file_system_(std::move(file_system)), directory_(std::move(directory)) {}
  // Sees the files as they are now.
  Status Refresh();
  // Whether the attempt had no writer when the files were last listed, so that the listing is final.
  bool IsSettled(uint32_t rank, uint32_t attempt) const { return listing_->settled.contains({rank, attempt}); }
  // The same listing, for another thread.
  std::shared_ptr<TraceFiles> Clone() const;

  const std::string& directory() const { return directory_; }
  // By rank, attempt and segment.
  const std::vector<File>& files() const { return listing_->files; }
  // Of those, and of the ledgers.
  uint64_t bytes() const { return listing_->bytes; }
  // A sentence for each folder that has a rank which another has too. The one that began it last counts.
  const std::vector<std::string>& left_out() const { return listing_->left_out; }
  std::span<const File> FilesOf(uint32_t rank) const;
  const std::vector<uint32_t>& ranks() const { return listing_->ranks; }
  // The rank asked for, or the lowest. Fails if there is no such rank.
  Result<uint32_t> ChooseRank(std::optional<uint32_t> rank) const;
  const std::string& FolderOf(uint32_t rank) const;
  std::string PathOf(uint32_t rank, std::string_view name) const { return FolderOf(rank) + "/" + std::string(name); }
  std::string PathOf(const FileName& name) const { return PathOf(name.id.rank, Format(name)); }

  // A file that does not exist is kNotRecorded: the ring may remove one at any time.
  Result<std::shared_ptr<const FrameReader>> Open(const FileName& name);
  // That of the rank's latest attempt which has one, or of the one given.
  std::optional<SegmentInfo> ReadInfo(uint32_t rank, std::optional<uint32_t> attempt = {});
  Result<Bytes> ReadBlock(const SegmentId& segment, const BlockRef& ref);
  // As the ledger has it now. False if that cannot be read.
  bool WasEvicted(const FileName& name);

  // May be null.
  ValueSource* value_source() const { return value_source_.get(); }
  void set_value_source(std::shared_ptr<ValueSource> source) { value_source_ = std::move(source); }

  // These ask the disk each time. The first may wait for the heartbeat of a writer on another machine.
  RunState StateUnlessClosed(uint32_t rank, uint32_t attempt) const;
  bool HasUnrecordedCommand(uint32_t rank) const {
    return file_system_->Open(PathOf(rank, kUnrecordedCommandName)).ok();
  }
  bool HasLedger(uint32_t rank) const { return file_system_->Open(PathOf(rank, LedgerName(rank))).ok(); }
  Result<Ledger> ReadLedger(uint32_t rank) const;
  Result<Bytes> ReadJournal(uint32_t rank, uint32_t attempt) const;

 private:
  static constexpr size_t kMostOpen = 8;
  struct Listing {
    std::vector<File> files;
    std::vector<uint32_t> ranks;
    uint64_t bytes = 0;
    int64_t listed_ns = 0;
    std::map<uint32_t, std::string> folders;  // By rank. Empty if all lie in the directory itself.
    std::vector<std::string> left_out;
    std::set<std::pair<uint32_t, uint32_t>> settled;
  };
  Status ListOne(const std::string& folder, Listing& listing) const;
  Status ListSeveral(const std::vector<std::string>& folders, bool all_are_traces, Listing& listing) const;

  std::shared_ptr<FileSystem> file_system_;
  std::shared_ptr<ValueSource> value_source_;
  std::string directory_;
  std::shared_ptr<const Listing> listing_ = std::make_shared<Listing>();
  std::list<std::pair<FileName, std::shared_ptr<const FrameReader>>> open_;  // Most recently used first.
  BlockReader blocks_;
  std::map<uint32_t, Ledger> ledgers_;  // A cache: what has been evicted stays so.
};

Error NoSuchRank(const std::string& path, uint32_t rank, std::span<const uint32_t> ranks);

}  // namespace steptape
