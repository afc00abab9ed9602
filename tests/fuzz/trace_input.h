#pragma once

#include "schema/journal.h"
#include "tests/fuzz/memory_disk.h"

// A fuzzer's input is a whole trace: each file as a marker, a line with its name, and its bytes.
namespace steptape::testing {

inline constexpr std::string_view kFileMarker = "\n==> ";
// A journal is mostly zeros. An input has this much of its start, and then its special cells.
inline constexpr size_t kJournalHeadBytes = sizeof(FileHeader) + 2 * kCellBytes;
inline constexpr const char* kFuzzedTrace = "run";

MemoryDisk UnpackTrace(ByteSpan input);
// Gives every header, frame and journal cell a valid checksum, so that what lies behind them is reached.
void Reseal(MemoryDisk& disk);
// Does all that a reader can do with it. Aborts if `recover` writes a copy that does not verify.
void ReadEverything(MemoryDisk& disk);

}  // namespace steptape::testing
