#include "replayer/trace/trace_files.h"

#include <algorithm>
#include <filesystem>

#include "core/errors.h"
#include "core/machine.h"
#include "core/rank_list.h"
#include "core/step_set.h"
#include "core/text.h"
#include "schema/liveness.h"
#include "schema/packed_trace.h"
#include "schema/payloads.h"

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

std::vector<std::string> FoldersIn(FileSystem& file_system, const std::vector<std::string>& parents) {
  std::vector<std::string> folders;
  for (const std::string& parent : parents) {
    for (const std::string& name : file_system.ListFolders(parent))
      folders.push_back(fmt::format("{}/{}", parent, name));
  }
  return folders;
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

Status TraceFiles::ListOne(const std::string& folder, Listing& listing) const {
  const Result<std::vector<DirectoryEntry>> entries = file_system_->List(folder);
  if (!entries.ok()) return NotATrace(folder, entries.error());
  for (const DirectoryEntry& entry : *entries) {
    const std::optional<FileName> name = ParseFileName(entry.name);
    if (name) listing.files.push_back({*name, entry.size});
    if (name || entry.name.ends_with(".ledger")) listing.bytes += entry.size;
  }
  std::ranges::sort(listing.files, {}, &File::name);
  for (const auto& [name, size] : listing.files) {
    if (BeginsAttempt(name.kind) && (listing.ranks.empty() || listing.ranks.back() != name.id.rank))
      listing.ranks.push_back(name.id.rank);
  }
  if (listing.ranks.empty())
    return Invalid("'{}' is not a trace: it holds no file like {}. For another tool's files, see steptape import",
                   folder, Format(FileName()));
  return {};
}

Status TraceFiles::ListSeveral(const std::vector<std::string>& folders, bool all_are_traces, Listing& listing) const {
  std::vector<TraceFiles> traces;
  std::map<uint32_t, size_t> homes;
  const auto started = [&](size_t trace, uint32_t rank) {
    const int64_t when = traces[trace].ReadInfo(rank).value_or(SegmentInfo()).started_ns;
    traces[trace].open_.clear();
    return when;
  };
  size_t with_new_ranks = 0;
  for (const std::string& folder : folders) {
    const auto own = std::make_shared<Listing>();
    Status listed = ListOne(folder, *own);
    if (!listed.ok() && all_are_traces) return listed;
    if (!listed.ok()) continue;
    const size_t index = traces.size(), known = homes.size();
    traces.emplace_back(file_system_, folder).listing_ = own;
    for (const uint32_t rank : own->ranks) {
      size_t& home = homes.try_emplace(rank, index).first->second;
      if (home != index && started(index, rank) > started(home, rank)) home = index;
    }
    with_new_ranks += homes.size() > known ? 1 : 0;
  }
  if (traces.size() > 1 && with_new_ranks == 1) {
    return Invalid("'{}' is not one trace: '{}' and '{}' hold the same ranks. Give one of them", directory_,
                   traces[0].directory(), traces[1].directory());
  }
  listing.files.clear();
  for (const auto& [rank, home] : homes) {
    listing.ranks.push_back(rank);
    listing.folders.emplace(rank, traces[home].directory());
    std::ranges::copy(traces[home].FilesOf(rank), std::back_inserter(listing.files));
  }
  for (size_t index = 0; index < traces.size(); ++index) {
    listing.bytes += traces[index].bytes();
    RankList repeated;
    for (const uint32_t rank : traces[index].ranks()) {
      if (homes[rank] != index) repeated.Append(rank);
    }
    if (repeated.empty()) continue;
    listing.left_out.push_back(fmt::format("the files of {} in '{}' are left out, as '{}' has them too",
                                           repeated.Describe(), traces[index].directory(),
                                           listing.folders[repeated[0]]));
  }
  return {};
}

Status TraceFiles::Refresh() {
  auto listing = std::make_shared<Listing>();
  listing->listed_ns = NowNs();
  for (const uint32_t rank : ranks()) {
    const uint32_t attempt = FilesOf(rank).back().name.id.attempt;
    if (IsSettled(rank, attempt) || StateUnlessClosed(rank, attempt) == RunState::kDied)
      listing->settled.emplace(rank, attempt);
  }
  if (Status listed = ListOne(directory_, *listing); !listed.ok()) {
    const bool joined = listed.error().code == ErrorCode::kNotFound && directory_.find(':') != std::string::npos;
    std::vector<std::string> folders;
    for (const std::string_view folder : joined ? Split(directory_, ":") : std::vector<std::string_view>())
      folders.emplace_back(folder);
    if (!joined) folders = FoldersIn(*file_system_, {directory_});
    STEPTAPE_TRY(ListSeveral(folders, joined, *listing));
    if (listing->ranks.empty()) STEPTAPE_TRY(ListSeveral(FoldersIn(*file_system_, folders), false, *listing));
    if (listing->ranks.empty()) return listed;
  }
  listing_ = std::move(listing);
  open_.clear();
  return {};
}

std::shared_ptr<TraceFiles> TraceFiles::Clone() const {
  auto clone = std::make_shared<TraceFiles>(file_system_, directory_);
  clone->listing_ = listing_;
  return clone;
}

std::span<const TraceFiles::File> TraceFiles::FilesOf(uint32_t rank) const {
  const auto rank_of = [](const File& file) { return file.name.id.rank; };
  return {std::ranges::lower_bound(files(), rank, {}, rank_of), std::ranges::upper_bound(files(), rank, {}, rank_of)};
}

std::optional<SegmentInfo> TraceFiles::ReadInfo(uint32_t rank, std::optional<uint32_t> attempt) {
  const std::span<const File> own = FilesOf(rank);
  for (auto file = own.rbegin(); file != own.rend(); ++file) {
    const FileName& name = file->name;
    if (name.kind != FileKind::kSteps || attempt.value_or(name.id.attempt) != name.id.attempt) continue;
    const auto reader = Open(name);
    if (!reader.ok()) continue;
    Result<SegmentInfo> info = (*reader)->Read(sizeof(FileHeader), FrameKind::kSegmentInfo, DecodeSegmentInfo);
    if (info.ok()) return *std::move(info);
  }
  return std::nullopt;
}

Result<uint32_t> TraceFiles::ChooseRank(std::optional<uint32_t> rank) const {
  if (!rank || std::ranges::binary_search(ranks(), *rank)) return rank.value_or(ranks().front());
  return NoSuchRank(directory_, *rank, ranks());
}

Error NoSuchRank(const std::string& path, uint32_t rank, std::span<const uint32_t> ranks) {
  return MakeError(ErrorCode::kNotFound, "'{}' has no rank {}. Its ranks are {}", path, rank,
                   FormatSteps(std::vector<int64_t>(ranks.begin(), ranks.end())));
}

const std::string& TraceFiles::FolderOf(uint32_t rank) const {
  const auto folder = listing_->folders.find(rank);
  return folder == listing_->folders.end() ? directory_ : folder->second;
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
  const Liveness writer = LivenessOf(*file_system_, FolderOf(rank), rank, attempt, listing_->listed_ns);
  return writer == Liveness::kAlive  ? RunState::kRunning
         : writer == Liveness::kGone ? RunState::kDied
                                     : RunState::kUnknown;
}

Result<Ledger> TraceFiles::ReadLedger(uint32_t rank) const {
  return steptape::ReadLedger(*file_system_, PathOf(rank, LedgerName(rank)));
}

Result<Bytes> TraceFiles::ReadJournal(uint32_t rank, uint32_t attempt) const {
  return ReadJournalFile(*file_system_, PathOf({{rank, attempt, 0}, FileKind::kJournal}));
}

}  // namespace steptape
