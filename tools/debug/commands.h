#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tools/debug/line_editor.h"
#include "tools/debug/session.h"

namespace steptape::cli {

inline constexpr std::string_view kDebugPrompt = "(steptape) ";

// Reads the terminal debugger's language.
class Interpreter {
 public:
  // With `echo`, a script's lines are printed as if they had been typed.
  Interpreter(DebugSession& session, bool echo) : session_(session), echo_(echo) {}

  // An empty line repeats a move.
  Status RunTyped(std::string_view line);
  // What was not recorded is reported and noted in the session, and stops a script only in a goto.
  Status RunScripted(std::string_view line);
  Status RunFile(const std::string& path);
  bool has_quit() const { return has_quit_; }

  LineEditor::Completions Complete(std::string_view before_cursor);

 private:
  struct Command;
  static std::span<const Command> Commands();
  static Result<const Command*> Find(std::string_view word);
  static Status Help(std::string_view topic);
  const std::vector<std::string>& Names();

  DebugSession& session_;
  const bool echo_;
  bool has_quit_ = false;
  int files_open_ = 0;
  std::string last_move_;
  std::vector<std::string> names_;
};

}  // namespace steptape::cli
