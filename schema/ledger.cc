#include "schema/ledger.h"

#include <algorithm>

#include "core/errors.h"
#include "schema/frame_reader.h"
#include "schema/limits.h"
#include "schema/payloads.h"

namespace steptape {

const FileRun* FileRuns::From(FileKind kind, uint32_t segment) const {
  const auto end_of = [](const FileRun& run) { return std::pair(run.kind, run.last); };
  const auto found = std::ranges::lower_bound(runs, std::pair(kind, segment), {}, end_of);
  return found != runs.end() && found->kind == kind ? &*found : nullptr;
}

bool FileRuns::Has(FileKind kind, uint32_t segment) const {
  const FileRun* run = From(kind, segment);
  return run != nullptr && run->first <= segment;
}

void FileRuns::Add(FileRun run) {
  std::erase_if(runs, [&](const FileRun& other) {
    if (other.kind != run.kind || other.last + uint64_t{1} < run.first || other.first > run.last + uint64_t{1})
      return false;
    run = {run.kind, std::min(run.first, other.first), std::max(run.last, other.last)};
    return true;
  });
  const auto start_of = [](const FileRun& other) { return std::pair(other.kind, other.first); };
  runs.insert(std::ranges::lower_bound(runs, start_of(run), {}, start_of), run);
}

void FileRuns::Remove(FileKind kind, uint32_t segment) {
  if (!Has(kind, segment)) return;
  const FileRun run = *From(kind, segment);
  runs.erase(runs.begin() + (From(kind, segment) - runs.data()));
  if (run.first < segment) Add({kind, run.first, segment - 1});
  if (segment < run.last) Add({kind, segment + 1, run.last});
}

void AttemptEntry::NoteEvicted(FileKind kind, uint32_t segment) {
  rollups.Remove(kind, segment);
  if (kind != FileKind::kSteps && kind != FileKind::kValues) return;
  evicted.Add({kind, segment, segment});
  if (kind != FileKind::kSteps) return;
  std::erase(cut_short, segment);
  const FileRun steps = *evicted.From(kind, segment);
  std::erase_if(evicted.runs, [&](const FileRun& run) {
    return run.kind == FileKind::kValues && steps.first <= run.first && run.last <= steps.last;
  });
}

const AttemptEntry* Ledger::Find(uint32_t attempt) const {
  const auto found = std::ranges::lower_bound(attempts, attempt, {}, &AttemptEntry::attempt);
  return found != attempts.end() && found->attempt == attempt ? &*found : nullptr;
}

AttemptEntry& Ledger::Of(uint32_t attempt) {
  const auto found = std::ranges::lower_bound(attempts, attempt, {}, &AttemptEntry::attempt);
  return found != attempts.end() && found->attempt == attempt ? *found : *attempts.insert(found, AttemptEntry{attempt});
}

bool Ledger::WasEvicted(const FileName& file) const {
  const AttemptEntry* entry = Find(file.id.attempt);
  return entry != nullptr &&
         (entry->evicted.Has(file.kind, file.id.segment) || entry->evicted.Has(FileKind::kSteps, file.id.segment));
}

Result<Ledger> ReadLedger(FileSystem& file_system, const std::string& path) {
  const auto file = FrameReader::Open(file_system, path, FileKind::kLedger);
  if (!file.ok()) return file.error().code == ErrorCode::kNotFound ? Result<Ledger>(Ledger()) : file.error();
  if ((*file)->header_gap()) return Error{ErrorCode::kDamaged, (*file)->header_gap()->cause};
  STEPTAPE_ASSIGN(FrameReader::Stored frame, (*file)->ReadStored(sizeof(FileHeader), FrameKind::kLedger));
  if (frame.header.raw_size > kMaxLedgerBytes) return Error{ErrorCode::kDamaged, "it is larger than a ledger may be"};
  STEPTAPE_ASSIGN(const Bytes payload, DecodePayload(frame.header, std::move(frame.payload)));
  return DecodeLedger(payload);
}

Bytes LedgerFile(const Ledger& ledger) {
  const FileHeader header = MakeFileHeader(FileKind::kLedger);
  Bytes file(BytesOf(header).begin(), BytesOf(header).end());
  FrameEncoder().Append({FrameKind::kLedger, kInitialStep, Encode(ledger)}, file.size(), file);
  return file;
}

}  // namespace steptape
