#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "core/bytes.h"
#include "schema/model.h"
#include "steptape/result.h"

// The files of a segment: their names, and the header that each starts with.
namespace steptape {

inline constexpr uint16_t kFormatMajor = 1;  // A reader refuses a higher one.
inline constexpr uint16_t kFormatMinor = 1;  // A higher one only adds what a reader may skip.

enum class FileKind : uint32_t {
  kSteps = 1,
  kValues = 2,
  kFineRollUps = 3,
  kCoarseRollUps = 4,
  kJournal = 5,
  kLedger = 6
};
// The kinds that are named after a segment. An attempt's journal goes by its segment 0.
inline constexpr FileKind kLastSegmentFileKind = FileKind::kJournal;
// Whether such a file shows that an attempt has begun. On a full disk the journal may be all that it has.
inline bool BeginsAttempt(FileKind kind) { return kind == FileKind::kSteps || kind == FileKind::kJournal; }

// An empty file that `steptape record` puts into an existing trace, and that the next attempt removes.
inline constexpr std::string_view kUnrecordedCommandName = "unrecorded-command";

// How many step numbers one roll-up spans.
inline constexpr int64_t kFineRollUpSpan = 64;
inline constexpr int64_t kCoarseRollUpSpan = 4096;

struct FileName {
  SegmentId id;
  FileKind kind = FileKind::kSteps;
  auto operator<=>(const FileName&) const = default;
};
// Like "rank0-attempt0-000000.steps".
std::string Format(const FileName& name);
std::optional<FileName> ParseFileName(std::string_view name);

// The files that a rank has one of, whatever its attempts.
std::string LedgerName(uint32_t rank);
std::string LockName(uint32_t rank);
// The writer holds two of that file's locks: one that excludes others, and one that says which attempt is running.
inline constexpr uint32_t kWriterLock = 0;
constexpr uint32_t AttemptLock(uint32_t attempt) { return attempt + 1; }
// The file is empty, except while someone asks its writer for a snapshot. The writer does not look for a new file
// instead, because NFS remembers for up to a minute that a file does not exist.
inline constexpr uint64_t kSizeOfSnapshotRequest = 1;

struct FileHeader {
  std::array<uint8_t, 8> magic;
  uint16_t major;
  uint16_t minor;
  FileKind kind;
  uint64_t required_features;  // A reader refuses a file with a bit that it does not know. None is defined.
  uint64_t checksum;           // Of the bytes before it.
};
static_assert(sizeof(FileHeader) == 32);

FileHeader MakeFileHeader(FileKind kind);
// kDamaged if it is not a header of this kind, and kUnsupported if it is one from a newer version.
Status CheckFileHeader(const FileHeader& header, FileKind kind);

}  // namespace steptape
