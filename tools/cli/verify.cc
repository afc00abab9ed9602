#include "replayer/integrity/verify.h"
#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/terminal.h"
#include "tools/present/json.h"

namespace steptape::cli {

Result<Exit> Verify(const VerifyArguments& arguments) {
  auto progress = std::make_optional<Progress>(arguments.ray ? "ranks" : "MiB");
  const int shift = arguments.ray ? 0 : 20;
  const auto show = [&](uint64_t done, uint64_t total) { progress->Update(done >> shift, total >> shift); };
  STEPTAPE_ASSIGN(const Integrity found,
                  steptape::Verify(arguments.path, OptionsOf(arguments), show, ClusterOf(arguments.path, arguments)));
  progress.reset();
  const std::string extent = fmt::format("{} in {}, {}{}", Counted(found.steps, "step"), Counted(found.files, "file"),
                                         FormatByteSize(found.bytes),
                                         found.ranks.size() > 1 ? ", over " + Counted(found.ranks.size(), "rank") : "");
  if (arguments.json) {
    PrintJson({{"gaps", GapsJson(found.gaps)},
               {"steps", found.steps},
               {"files", found.files},
               {"bytes", found.bytes},
               {"ranks", found.ranks},
               {"problems", found.problems}});
  } else if (found.gaps.empty()) {
    PrintLine(fmt::format("{} {}: {}.", arguments.path,
                          found.problems.empty() ? "is sound" : "is not one whole run, though its files are sound",
                          extent));
  } else {
    PrintLine(
        fmt::format("{} has {}. The rest can be read: {}.", arguments.path, Counted(found.gaps.size(), "gap"), extent));
    PrintGaps(found.gaps);
    PrintLine();
    PrintLine(fmt::format("For a clean copy: steptape recover {} -o OUT", ShellQuoted(arguments.path)));
  }
  for (size_t i = 0; !arguments.json && i < found.problems.size(); ++i)
    PrintLine("Note that " + found.problems[i] + ".");
  return found.gaps.empty() && found.problems.empty() ? Exit::kClean : Exit::kFindings;
}

}  // namespace steptape::cli
