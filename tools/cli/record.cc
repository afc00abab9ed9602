// Puts the options into variables and a sitecustomize.py on Python's path, and then becomes the command. The rest is
// the work of steptape/torch/_unchanged.py.
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "core/errors.h"
#include "core/selector.h"
#include "core/step_set.h"
#include "core/text.h"
#include "core/watch/rule.h"
#include "tools/cli/verbs.h"

namespace steptape::cli {
namespace {

namespace fs = std::filesystem;

// Python checks all options again, but only once the script has imported torch, which may be minutes later.
Status Validate(const std::string& option, const std::string& value) {
  const auto refuse = [&](std::string_view expected) { return Invalid("it is '{}', and must be {}", value, expected); };
  if (option == "keep" || option == "include" || option == "exclude") {
    STEPTAPE_TRY(Selector::Parse(value));
  } else if (option == "trigger") {
    STEPTAPE_TRY(ParseRule(value));
  } else if (option == "budget") {
    STEPTAPE_TRY(ParseByteSize(value));
  } else if (option == "on_trigger" && value != "continue" && value != "stop") {
    return refuse("continue or stop");
  } else if (option == "keep_steps" || (option == "rerunnable" && value != "true" && value != "trigger")) {
    STEPTAPE_TRY(StepSet::Parse(value));
  } else if (option == "every" || option == "start_step" || option == "snapshot_every") {
    const int64_t least = option == "every" ? 1 : 0;
    if (ParseInteger(value).value_or(-1) < least) return refuse(fmt::format("a whole number from {} on", least));
  } else if (option == "level" && value != "ops" && value != "modules") {
    return refuse("ops or modules");
  } else if (option == "if_exists" && value != "append" && value != "error") {
    return refuse("append or error");
  } else if (option == "config" && access(value.c_str(), R_OK) != 0) {
    return Invalid("cannot read '{}': {}", value, std::strerror(errno));
  } else if (value.empty()) {
    return Invalid("it is empty");
  }
  return {};
}

Status RefuseIsolatedPython(const std::vector<std::string>& command) {
  if (!fs::path(command.front()).filename().string().starts_with("python")) return {};
  for (const std::string& word : std::span(command).subspan(1)) {
    if (!word.starts_with('-') || word.starts_with("--")) break;
    const std::string flags = word.substr(0, word.find_first_of("cmWX"));
    if (flags.find_first_of("EIS") != std::string::npos) {
      return Invalid("with {} Python skips the start-up code that records. Drop it, or call steptape.torch.record",
                     word);
    }
  }
  return {};
}

Result<fs::path> StartupDirectory() {
  std::error_code error;
  const fs::path directory =
      fs::read_symlink("/proc/self/exe", error).parent_path().parent_path() / "share/steptape/startup";
  if (error || !fs::exists(directory / "sitecustomize.py", error)) {
    return MakeError(ErrorCode::kNotFound, "'{}' is missing. Install Steptape again",
                     (directory / "sitecustomize.py").string());
  }
  return directory;
}

void SetVariable(std::string name, const std::string& value) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
}

}  // namespace

Result<Exit> Record(const RecordArguments& arguments) {
  STEPTAPE_TRY(RefuseIsolatedPython(arguments.command));
  for (const auto& [option, values] : arguments.options) {
    std::string flag = "--" + option;
    std::ranges::replace(flag, '_', '-');
    for (const std::string& value : values) {
      if (const Status status = Validate(option, value); !status.ok()) return Within(flag, status.error());
    }
    // A lone 1 would read as "true".
    const bool one_step = option == "rerunnable" && !values.empty() && ParseInteger(values[0]);
    const std::string joined = one_step ? values[0] + "-" + values[0] : Join(values, option == "trigger" ? ";" : ",");
    if (!values.empty()) SetVariable("steptape_" + option, joined);
  }
  STEPTAPE_ASSIGN(const fs::path startup, StartupDirectory());
  const char* path = std::getenv("PYTHONPATH");
  SetVariable("PYTHONPATH", startup.string() + (path != nullptr && *path != '\0' ? std::string(":") + path : ""));
  // Who began it, and where: relative paths must mean the same to a script that changes directory, and to its workers.
  std::error_code no_directory;
  SetVariable("STEPTAPE_RECORD", fmt::format("{}:{}", getpid(), fs::current_path(no_directory).string()));

  std::vector<char*> words;
  for (const std::string& word : arguments.command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execvp(words.front(), words.data());
  const bool is_script = arguments.command.front().ends_with(".py");
  return MakeError(ErrorCode::kIo, "cannot run '{}': {}{}", words.front(), std::strerror(errno),
                   is_script ? ". Put python before it" : "");
}

}  // namespace steptape::cli
