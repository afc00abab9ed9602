#include "recorder/disk/ring.h"

#include <algorithm>

#include "core/errors.h"
#include "core/launcher.h"
#include "core/text.h"
#include "schema/journal.h"

namespace steptape {
namespace {

constexpr uint64_t kDiskBlock = 4096;
// A file costs at least this share of the budget, or of a smaller disk, so that their number is bounded too.
constexpr uint64_t kMostFiles = 16384;
// An attempt without files still replaces the steps of earlier ones, so the ledger remembers a few.
constexpr size_t kMostAttemptsWithoutFiles = 16;

uint64_t InBlocks(uint64_t size) { return DivideRoundingUp(size, kDiskBlock) * kDiskBlock; }

}  // namespace

class Ring::File final : public WritableFile {
 public:
  File(Ring& ring, const FileName& name, std::unique_ptr<WritableFile> file)
      : ring_(ring), name_(name), file_(std::move(file)) {
    if (name.kind == FileKind::kValues) ring_.open_values_.insert(name);
  }
  ~File() override { Release(); }

  Result<size_t> Write(ByteSpan bytes) override {
    STEPTAPE_TRY(ring_.Reserve(name_, size_ + bytes.size()));
    STEPTAPE_ASSIGN(const size_t written, file_->Write(bytes));
    size_ += written;
    ring_.bytes_written_ += written;
    return written;
  }
  Status Sync() override { return file_->Sync(); }
  Status Close() override {
    if (ring_.sync_) STEPTAPE_TRY(file_->Sync());
    Release();
    return file_->Close();
  }

 private:
  void Release() {
    if (const auto file = ring_.files_.find(name_); file != ring_.files_.end()) file->second.open = false;
    ring_.open_values_.erase(name_);
    ring_.closed_pinned_bytes_.reset();
  }

  Ring& ring_;
  FileName name_;
  std::unique_ptr<WritableFile> file_;
  uint64_t size_ = 0;
};

Ring::Ring(RankClaim claim, uint32_t world_size, const RecorderOptions& options, FaultLog& faults)
    : claim_(std::move(claim)),
      file_system_(*claim_.file_system),
      faults_(faults),
      budget_(options.budget_bytes),
      snapshot_bytes_(options.snapshot_bytes),
      sync_(options.sync),
      ranks_on_disk_(world_size),
      limit_(budget_) {
  uint64_t found = 0;
  for (const auto& [name, size] : claim_.sizes) found += size;
  const Result<uint64_t> free = file_system_.FreeBytes(claim_.directory);
  least_cost_ = std::max<uint64_t>(std::min(budget_, free.ok() ? found + *free : budget_) / kMostFiles, 1);
  for (const auto& [name, size] : std::exchange(claim_.sizes, {})) SetSize(name, size);
  if (found > budget_) {
    faults_.Warn(fmt::format("rank {} of '{}' takes {}, and the budget is {}. Its oldest files are removed",
                             claim_.rank, claim_.directory, FormatByteSize(found), FormatByteSize(budget_)));
  }
  if (!claim_.ledger_damage.empty()) {
    faults_.Warn(fmt::format("'{}' is damaged, so earlier triggers no longer pin their steps: {}",
                             claim_.PathOf(LedgerName(claim_.rank)), claim_.ledger_damage));
  }
}

uint64_t Ring::CostOf(uint64_t size) const { return InBlocks(std::max(size, least_cost_)); }

void Ring::SetSize(const FileName& name, uint64_t size) {
  RingFile& file = files_[name];
  used_ += CostOf(size) - file.cost;
  file.size = size;
  file.cost = CostOf(size);
  most_used_ = std::max(most_used_, used_);
}

void Ring::ShareDiskWithLocalRanksOnly() {
  if (const uint32_t local = LocalWorldSize(); local > 0) ranks_on_disk_ = std::min(ranks_on_disk_, local);
}

uint32_t Ring::RanksOnDisk() {
  if (ranks_on_disk_ > 0) return ranks_on_disk_;
  const Result<std::vector<DirectoryEntry>> entries = file_system_.List(claim_.directory);
  const auto is_lock = [](const DirectoryEntry& entry) { return entry.name.ends_with(".lock"); };
  return std::max<uint32_t>(entries.ok() ? std::ranges::count_if(*entries, is_lock) : 1, claim_.ranks_seen);
}

// The run's checkpoints may need this disk, so all ranks together leave at least as much free as they take. A short
// disk is no reason to remove what is pinned: that comes on top of the least room in which a ring can turn.
void Ring::MeasureDisk() {
  const Result<uint64_t> free = file_system_.FreeBytes(claim_.directory);
  if (!free.ok()) return;
  const uint64_t share = (used_ + *free) / 2 / RanksOnDisk();
  limit_ = std::min(budget_, std::max({share, most_used_, kSmallestBudget}));
  closed_pinned_bytes_.reset();
  if (limit_ < budget_) limit_ = std::min(budget_, std::max(limit_, ClosedPinnedBytes() + kSmallestBudget));
}

std::set<FileName> Ring::Pinned() const {
  // What earlier attempts have pinned is on the disk already, so only the budget bounds it.
  uint64_t inherited = 0;
  for (const auto& [name, file] : files_) inherited += name.id.attempt < claim_.attempt ? file.cost : 0;
  const uint64_t most = std::min(budget_ / 2, limit_ / 2 + inherited);
  std::set<FileName> pinned = PinnedFiles(files_, claim_.ledger, claim_.rank, most);
  if (limit_ == budget_) return pinned;
  // A full disk may be what ended the attempt before, so its last steps do not pay for it.
  for (auto file = std::make_reverse_iterator(files_.lower_bound({{claim_.rank, claim_.attempt, 0}}));
       file != files_.rend(); ++file) {
    if (file->first.kind != FileKind::kSteps) continue;
    if (file->second.cost <= budget_ / 8) pinned.insert(file->first);
    break;
  }
  return pinned;
}

uint64_t Ring::ClosedPinnedBytes() {
  if (!closed_pinned_bytes_) {
    closed_pinned_bytes_ = 0;
    for (const FileName& name : Pinned()) {
      if (const RingFile& file = files_.at(name); !file.open) *closed_pinned_bytes_ += file.cost;
    }
  }
  return *closed_pinned_bytes_;
}

uint64_t Ring::segment_limit() {
  constexpr uint64_t kLeastSegments = 16;
  // Pins that are larger than a short disk's share leave less to turn in.
  const uint64_t unpinned = limit_ - std::min(limit_, ClosedPinnedBytes());
  return std::min(limit_, 2 * unpinned) / kLeastSegments;
}

bool Ring::vanished() { return vanished_ = vanished_ || claim_.writer_lock->Vanished(); }

Status Ring::CheckPresent() {
  return vanished() ? MakeError(ErrorCode::kNotFound, "'{}' has been removed", claim_.directory) : Status();
}

Result<std::unique_ptr<WritableFile>> Ring::Create(const FileName& name) {
  STEPTAPE_TRY(CheckPresent());
  MeasureDisk();
  STEPTAPE_TRY(MakeRoom(CostOf(0)));
  STEPTAPE_ASSIGN(std::unique_ptr<WritableFile> file, file_system_.Create(claim_.PathOf(Format(name))));
  SetSize(name, 0);
  files_[name].open = directory_changed_ = true;
  return {std::make_unique<File>(*this, name, std::move(file))};
}

Result<std::unique_ptr<MappedFile>> Ring::CreateJournal() {
  std::ignore = MakeRoom(CostOf(kJournalBytes));  // If that fails, so will the first segment, which is reported.
  Result<std::unique_ptr<MappedFile>> journal =
      file_system_.CreateMapped(claim_.PathOf(Format(JournalName())), EmptyJournal());
  if (!journal.ok() && journal.error().code == ErrorCode::kAlreadyExists) return journal;  // It is another writer's.
  SetSize(JournalName(), kJournalBytes);
  files_[JournalName()].open = true;
  return journal;
}

void Ring::ListRollUps() {
  for (auto file = files_.lower_bound({{claim_.rank, claim_.attempt, 0}}); file != files_.end(); ++file) {
    const auto [id, kind] = file->first;
    if (kind == FileKind::kFineRollUps || kind == FileKind::kCoarseRollUps)
      entry().rollups.Add({kind, id.segment, id.segment});
  }
}

Status Ring::Discard(uint32_t segment) {
  for (const FileKind kind : {FileKind::kValues, FileKind::kSteps}) {
    const FileName name = {{claim_.rank, claim_.attempt, segment}, kind};
    if (files_.contains(name)) STEPTAPE_TRY(Remove(name));
  }
  return {};
}

Status Ring::Remove(const FileName& name) {
  STEPTAPE_TRY(CheckPresent());
  STEPTAPE_TRY(file_system_.Remove(claim_.PathOf(Format(name))));
  used_ -= files_[name].cost;
  files_.erase(name);
  closed_pinned_bytes_.reset();
  return {};
}

bool Ring::HasRoomForValues(uint64_t bytes) {
  for (const FileName& name : open_values_) bytes += files_.at(name).size;
  return bytes + ClosedPinnedBytes() + kJournalBytes <= limit_ / 4 * 3;
}

Status Ring::Reserve(const FileName& name, uint64_t size) {
  const uint64_t cost = files_.at(name).cost;
  if (CostOf(size) > cost) STEPTAPE_TRY(MakeRoom(CostOf(size) - cost));
  SetSize(name, size);
  return {};
}

Status Ring::MakeRoom(uint64_t bytes) {
  // The ledger and its draft exist at once, and evictions make it grow, so it gets room to spare.
  while (true) {
    if (ledger_room_ == 0 || used_ + bytes > limit_) {
      const uint64_t room = 2 * InBlocks(LedgerFile(claim_.ledger).size() + kDiskBlock / 2);
      used_ += std::max(room, ledger_room_) - ledger_room_;
      ledger_room_ = std::max(room, ledger_room_);
    }
    if (used_ + bytes <= limit_) return {};
    if (limit_ < budget_ && !std::exchange(warned_of_disk_, true)) {
      faults_.Warn(fmt::format("the disk of '{}' is short of room, so the trace is held to {} instead of {}",
                               claim_.directory, FormatByteSize(limit_), FormatByteSize(budget_)));
    }
    const std::vector<FileName> victims =
        ChooseVictims(files_, Pinned(), limit_, snapshot_bytes_, used_ + bytes - limit_);
    if (victims.empty()) {
      return MakeError(ErrorCode::kNoSpace, "a budget of {} has no room for one step of this run. Raise it",
                       FormatByteSize(limit_));
    }
    STEPTAPE_TRY(Evict(victims));
  }
}

Status Ring::Evict(const std::vector<FileName>& victims) {
  for (const FileName& name : victims) claim_.ledger.Of(name.id.attempt).NoteEvicted(name.kind, name.id.segment);
  // A full disk has no room for the ledger until they are gone. Nor has the budget, after it was lowered.
  const bool noted = used_ <= budget_ && WriteLedger().ok();
  for (const FileName& name : victims) STEPTAPE_TRY(Remove(name));
  ForgetOldAttempts();
  return noted ? Status() : WriteLedger();
}

void Ring::ForgetOldAttempts() {
  const auto has_no_files = [this](const AttemptEntry& entry) {
    const auto file = files_.lower_bound({{claim_.rank, entry.attempt, 0}});
    const bool has_finding = std::ranges::count(claim_.ledger.findings, entry.attempt, &Pin::attempt) > 0;
    return entry.attempt != claim_.attempt && !has_finding &&
           (file == files_.end() || file->first.id.attempt != entry.attempt);
  };
  std::vector<AttemptEntry>& attempts = claim_.ledger.attempts;
  for (size_t count = std::ranges::count_if(attempts, has_no_files); count > kMostAttemptsWithoutFiles; --count) {
    attempts.erase(std::ranges::find_if(attempts, has_no_files));
  }
}

Status Ring::SaveLedger() {
  closed_pinned_bytes_.reset();
  used_ -= std::exchange(ledger_room_, 0);  // It may have grown.
  STEPTAPE_TRY(MakeRoom(0));
  return WriteLedger();
}

Status Ring::WriteLedger() {
  STEPTAPE_TRY(CheckPresent());
  STEPTAPE_TRY(file_system_.Replace(claim_.PathOf(LedgerName(claim_.rank)), LedgerFile(claim_.ledger), sync_));
  directory_changed_ = true;
  return sync_ ? SyncDirectory() : Status();
}

Status Ring::SyncDirectory() {
  return std::exchange(directory_changed_, false) ? file_system_.SyncDirectory(claim_.directory) : Status();
}

void Ring::GiveUpClaim() {
  vanished_ = true;
  claim_.attempt_lock.reset();
  claim_.writer_lock.reset();
}

bool Ring::SnapshotIsRequested() {
  const Result<std::unique_ptr<ReadableFile>> lock = file_system_.Open(lock_path());  // Opening gets past NFS's cache.
  return lock.ok() && (*lock)->size() == kSizeOfSnapshotRequest;
}

Status Ring::AcknowledgeSnapshot() { return file_system_.Resize(lock_path(), 0); }

}  // namespace steptape
