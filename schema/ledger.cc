#include "schema/ledger.h"

#include <algorithm>

#include "core/errors.h"
#include "schema/frame_reader.h"
#include "schema/limits.h"
#include "schema/payloads.h"

namespace steptape {

const FileRun* AttemptEntry::Eviction(FileKind kind, uint32_t segment) const {
  const auto found = std::ranges::find_if(
      evicted, [&](const FileRun& run) { return run.kind == kind && run.first <= segment && segment <= run.last; });
  return found == evicted.end() ? nullptr : &*found;
}

void AttemptEntry::NoteEvicted(FileKind kind, uint32_t segment) {
  FileRun merged = {kind, segment, segment};
  std::erase_if(evicted, [&](const FileRun& run) {
    if (run.kind != kind || run.last + uint64_t{1} < segment || run.first > segment + uint64_t{1}) return false;
    merged = {kind, std::min(merged.first, run.first), std::max(merged.last, run.last)};
    return true;
  });
  evicted.push_back(merged);
  if (kind == FileKind::kSteps) std::erase(cut_short, segment);
}

const AttemptEntry* Ledger::Find(uint32_t attempt) const {
  const auto found = std::ranges::find(attempts, attempt, &AttemptEntry::attempt);
  return found == attempts.end() ? nullptr : &*found;
}

AttemptEntry& Ledger::Of(uint32_t attempt) {
  const auto found = std::ranges::find(attempts, attempt, &AttemptEntry::attempt);
  return found == attempts.end() ? attempts.emplace_back(AttemptEntry{attempt}) : *found;
}

bool Ledger::WasEvicted(const FileName& file) const {
  const AttemptEntry* entry = Find(file.id.attempt);
  return entry != nullptr && entry->Eviction(file.kind, file.id.segment) != nullptr;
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
