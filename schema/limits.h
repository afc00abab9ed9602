#pragma once

#include <cstdint>

// Writers stay within these, and readers refuse what goes beyond. docs/limits.md lists them.
namespace steptape {

inline constexpr uint32_t kMaxFrameBytes = 256 << 20;
inline constexpr uint32_t kMaxTensorsPerStep = 1 << 20;
inline constexpr uint32_t kMaxEventsPerStep = 1 << 16;
inline constexpr uint32_t kMaxNameBytes = 4096;
inline constexpr uint32_t kMaxArgumentBytes = 256;
inline constexpr uint32_t kMaxPlacements = 4096;
inline constexpr int64_t kMaxStep = int64_t{1} << 62;
// Kept values are cut into blocks of this size; only a tensor's last block is shorter.
inline constexpr uint32_t kValueBlockBytes = 1 << 20;
// How many differences may lie between a block and one that stands alone. It bounds a read, and the reach of damage.
inline constexpr uint32_t kMaxDifferences = 15;
inline constexpr uint32_t kMaxLedgerBytes = 16 << 20;
// Attempts, pins, and runs of files together.
inline constexpr uint32_t kMaxLedgerEntries = 1 << 18;

}  // namespace steptape
