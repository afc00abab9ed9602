// seeds TRACE COPY OUT: packs a trace into the fuzzer's input OUT.original, and without compression into OUT.raw. COPY
// is a directory for it to use.
// seeds TRACE OUT: writes the recipe of its last step.
#include <cstdio>
#include <fstream>
#include <span>

#include "core/errors.h"
#include "replayer/integrity/recover.h"
#include "replayer/trace/trace.h"
#include "schema/recipe.h"
#include "tests/fuzz/trace_input.h"

// Compression would hide the FlatBuffers from the fuzzer's mutations, so in this program it never succeeds.
extern "C" int LZ4_compress_default(const char*, char*, int, int) {
  return 0;
}  // NOLINT(readability-identifier-naming)

namespace steptape::testing {
namespace {

Status Pack(const std::string& trace, const std::string& output) {
  std::ofstream out(output, std::ios::binary);
  STEPTAPE_ASSIGN(const std::vector<DirectoryEntry> entries, LocalFileSystem().List(trace));
  for (const DirectoryEntry& entry : entries) {
    STEPTAPE_ASSIGN(std::string bytes, ReadSmallFile(trace + "/" + entry.name, entry.size));
    if (entry.name.ends_with(".journal")) {
      bytes.erase(kJournalHeadBytes, kJournalBaseBytes - kJournalHeadBytes);
      bytes.erase(bytes.find_last_not_of('\0') + 1);
    }
    out << kFileMarker << entry.name << '\n' << bytes;
  }
  return {};
}

Status PackBoth(const std::string& trace, const std::string& copy, const std::string& output) {
  if (!trace.ends_with(".tape")) STEPTAPE_TRY(Pack(trace, output + ".original"));
  STEPTAPE_TRY(Recover(trace, copy));
  return Pack(copy, output + ".raw");
}

Status WriteRecipe(const std::string& path, const std::string& output) {
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(path));
  STEPTAPE_ASSIGN(const auto step, trace.Load(trace.steps().back()));
  STEPTAPE_ASSIGN(const Tensor recipe, FindTensor(*step, kRecipeName));
  STEPTAPE_ASSIGN(const Bytes bytes, recipe.ReadValues());
  std::ofstream(output, std::ios::binary) << std::string(bytes.begin(), bytes.end());
  return {};
}

}  // namespace
}  // namespace steptape::testing

int main(int argc, char** argv) {
  using namespace steptape::testing;
  if (argc != 3 && argc != 4) return 2;
  const steptape::Status status = argc == 3 ? WriteRecipe(argv[1], argv[2]) : PackBoth(argv[1], argv[2], argv[3]);
  if (!status.ok()) std::puts(status.error().message.c_str());
  return status.ok() ? 0 : 1;
}
