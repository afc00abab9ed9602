#include "replayer/trace/trace_files.h"

#include <algorithm>
#include <filesystem>

#include "core/errors.h"
#include "core/step_set.h"
#include "schema/packed_trace.h"

namespace steptape {
namespace {

Error NotATrace(const std::string& path, const Error& listing) {
  if (listing.code == ErrorCode::kNotFound)
    return MakeError(ErrorCode::kNotFound, "there is no trace at '{}': it does not exist", path);
  if (listing.code != ErrorCode::kInvalidArgument) return listing;
  if (ParseFileName(std::filesystem::path(path).filename().string())) {
    return Invalid("'{}' is one file of a trace. Give the directory that holds it", path);
  }
  return Invalid("'{}' is not a trace: a trace is a directory, or a file that steptape extract wrote", path);
}

}  // namespace

Result<std::shared_ptr<TraceFiles>> TraceFiles::Find(FileSystem& file_system, const std::string& directory) {
  std::string trimmed = directory;
  while (trimmed.size() > 1 && trimmed.ends_with('/')) trimmed.pop_back();
  std::shared_ptr<FileSystem> holder = OpenPackedTrace(file_system, trimmed);
  if (holder == nullptr) holder = {std::shared_ptr<void>(), &file_system};  // The caller owns it.
  auto files = std::make_shared<TraceFiles>(std::move(holder), std::move(trimmed));
  STEPTAPE_TRY(files->Refresh());
  return files;
}

Status TraceFiles::Refresh() {
  const Result<std::vector<DirectoryEntry>> entries = file_system_->List(directory_);
  if (!entries.ok()) return NotATrace(directory_, entries.error());
  std::vector<File> files;
  bytes_ = 0;
  for (const DirectoryEntry& entry : *entries) {
    const std::optional<FileName> name = ParseFileName(entry.name);
    if (name) files.push_back({*name, entry.size});
    if (name || entry.name.ends_with(".ledger")) bytes_ += entry.size;
  }
  if (std::ranges::none_of(files, [](const File& file) { return file.name.kind == FileKind::kSteps; })) {
    return Invalid("'{}' is not a trace: it holds no file like {}", directory_, Format(FileName()));
  }
  std::ranges::sort(files, {}, &File::name);
  files_ = std::move(files);
  open_.clear();
  return {};
}

std::span<const TraceFiles::File> TraceFiles::FilesOf(uint32_t rank) const {
  const auto rank_of = [](const File& file) { return file.name.id.rank; };
  return {std::ranges::lower_bound(files_, rank, {}, rank_of), std::ranges::upper_bound(files_, rank, {}, rank_of)};
}

std::vector<uint32_t> TraceFiles::ranks() const {
  std::vector<uint32_t> ranks;
  for (const auto& [name, size] : files_) {
    if (name.kind == FileKind::kSteps && (ranks.empty() || ranks.back() != name.id.rank)) ranks.push_back(name.id.rank);
  }
  return ranks;
}

Result<uint32_t> TraceFiles::ChooseRank(std::optional<uint32_t> rank) const {
  const std::vector<uint32_t> all = ranks();
  if (!rank || std::ranges::binary_search(all, *rank)) return rank.value_or(all.front());
  return MakeError(ErrorCode::kNotFound, "'{}' has no rank {}. Its ranks are {}", directory_, *rank,
                   FormatSteps(std::vector<int64_t>(all.begin(), all.end())));
}

Result<std::shared_ptr<const FrameReader>> TraceFiles::Open(const FileName& name) {
  const auto found = std::ranges::find_if(open_, [&](const auto& entry) { return entry.first == name; });
  if (found != open_.end()) {
    open_.splice(open_.begin(), open_, found);
    return open_.front().second;
  }
  Result<std::shared_ptr<const FrameReader>> reader = FrameReader::Open(*file_system_, PathOf(name), name.kind);
  if (!reader.ok() && reader.error().code == ErrorCode::kNotFound) {
    return MakeError(ErrorCode::kNotRecorded, "'{}' {}", PathOf(name),
                     WasEvicted(name) ? "was removed to stay within the budget" : "is missing");
  }
  if (reader.ok()) open_.emplace_front(name, *reader);
  if (open_.size() > kMostOpen) open_.pop_back();
  return reader;
}

Result<Bytes> TraceFiles::ReadBlock(const SegmentId& segment, const BlockRef& ref) {
  STEPTAPE_ASSIGN(const auto file, Open({segment, FileKind::kValues}));
  return blocks_.Read(*file, segment, ref);
}

bool TraceFiles::WasEvicted(const FileName& name) {
  Ledger& ledger = ledgers_[name.id.rank];
  if (ledger.WasEvicted(name)) return true;
  if (Result<Ledger> now = ReadLedger(name.id.rank); now.ok()) ledger = *std::move(now);
  return ledger.WasEvicted(name);
}

RunState TraceFiles::StateUnlessClosed(uint32_t rank, uint32_t attempt) const {
  const Result<bool> locked = file_system_->IsLocked(PathOf(LockName(rank)), AttemptLock(attempt));
  return !locked.ok() ? RunState::kUnknown : *locked ? RunState::kRunning : RunState::kDied;
}

Result<Ledger> TraceFiles::ReadLedger(uint32_t rank) const {
  return steptape::ReadLedger(*file_system_, PathOf(LedgerName(rank)));
}

Result<Bytes> TraceFiles::ReadJournal(uint32_t rank, uint32_t attempt) const {
  // A running writer may be in the middle of a cell.
  constexpr int kTries = 16;
  for (int tries = 1;; ++tries) {
    Result<Bytes> bytes = file_system_->Read(PathOf({{rank, attempt, 0}, FileKind::kJournal}), kJournalBytes);
    if (!bytes.ok() || tries == kTries || DecodeJournal(*bytes).ok()) return bytes;
  }
}

}  // namespace steptape
