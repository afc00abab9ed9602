#pragma once

#include <map>
#include <memory>
#include <string>

#include "schema/ledger.h"
#include "steptape/recorder.h"

namespace steptape {

// The right to write one rank of a trace, for as long as this lives, and what earlier attempts have left.
struct RankClaim {
  // Creates the directory if need be, and takes the next attempt. Fails with kAlreadyExists if the rank has a writer,
  // on this machine or on another.
  static Result<RankClaim> Take(FileSystem& file_system, const std::string& directory, uint32_t rank,
                                IfExists if_exists);

  std::string PathOf(const std::string& file) const { return directory + "/" + file; }

  FileSystem* file_system;
  std::string directory;
  uint32_t rank;
  uint32_t attempt = 0;
  std::unique_ptr<FileLock> writer_lock = {};
  std::unique_ptr<FileLock> attempt_lock = {};
  std::map<FileName, uint64_t> sizes = {};
  Ledger ledger = {};
  uint32_t ranks_seen = 1;         // One more than the highest rank that has a file there.
  std::string ledger_damage = {};  // If there is any, the ledger starts anew.
};

}  // namespace steptape
