#include "recorder/disk/ring.h"

#include <algorithm>

#include "core/errors.h"
#include "core/text.h"
#include "schema/journal.h"

namespace steptape {
namespace {

constexpr uint64_t kDiskBlock = 4096;
// A file costs at least this share of the budget, so that their number is bounded too.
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

Ring::Ring(RankClaim claim, const RecorderOptions& options, FaultLog& faults)
    : claim_(std::move(claim)),
      file_system_(*claim_.file_system),
      faults_(faults),
      budget_(options.budget_bytes),
      snapshot_bytes_(options.snapshot_bytes),
      sync_(options.sync),
      limit_(budget_) {
  uint64_t found = 0;
  for (const auto& [name, size] : std::exchange(claim_.sizes, {})) {
    SetSize(name, size);
    found += size;
  }
  if (found > budget_) {
    faults_.Warn(fmt::format("rank {} of '{}' takes {}, and the budget is {}. Its oldest files are removed",
                             claim_.rank, claim_.directory, FormatByteSize(found), FormatByteSize(budget_)));
  }
  if (!claim_.ledger_damage.empty()) {
    faults_.Warn(fmt::format("'{}' is damaged, so earlier triggers no longer pin their steps: {}",
                             claim_.PathOf(LedgerName(claim_.rank)), claim_.ledger_damage));
  }
}

uint64_t Ring::CostOf(uint64_t size) const { return InBlocks(std::max({size, limit_ / kMostFiles, uint64_t{1}})); }

void Ring::SetSize(const FileName& name, uint64_t size) {
  RingFile& file = files_[name];
  used_ += CostOf(size) - file.cost;
  file.size = size;
  file.cost = CostOf(size);
  most_used_ = std::max(most_used_, used_);
}

// The run's checkpoints may need this disk, so the trace stops growing once it takes as much as is free.
void Ring::MeasureDisk() {
  const Result<uint64_t> free = file_system_.FreeBytes(claim_.directory);
  if (free.ok()) limit_ = std::min(budget_, std::max({kSmallestBudget, most_used_, (used_ + *free) / 2}));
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
  STEPTAPE_TRY(MakeRoom(CostOf(kJournalBytes)));
  SetSize(JournalName(), kJournalBytes);
  files_[JournalName()].open = true;
  return file_system_.CreateMapped(claim_.PathOf(Format(JournalName())), EmptyJournal());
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
  if (!closed_pinned_bytes_) {
    closed_pinned_bytes_ = 0;
    for (const FileName& name : PinnedFiles(files_, pins(), claim_.rank, limit_ / 2)) {
      if (const RingFile& file = files_.at(name); !file.open) *closed_pinned_bytes_ += file.cost;
    }
  }
  for (const FileName& name : open_values_) bytes += files_.at(name).size;
  return bytes + *closed_pinned_bytes_ + kJournalBytes <= limit_ / 4 * 3;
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
    const std::vector<FileName> victims = ChooseVictims(files_, PinnedFiles(files_, pins(), claim_.rank, limit_ / 2),
                                                        limit_, snapshot_bytes_, used_ + bytes - limit_);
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
    return entry.attempt != claim_.attempt && (file == files_.end() || file->first.id.attempt != entry.attempt);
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

bool Ring::SnapshotIsRequested() { return file_system_.Open(claim_.PathOf(SnapshotRequestName(claim_.rank))).ok(); }

Status Ring::AcknowledgeSnapshot() { return file_system_.Remove(claim_.PathOf(SnapshotRequestName(claim_.rank))); }

}  // namespace steptape
