#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

struct editline;
struct history;

namespace steptape::cli {

// Reads lines from a terminal, with editing, a history that outlives the process, and completion.
class LineEditor {
 public:
  struct Completions {
    std::string_view typed;          // The end of the line, which each of them starts with.
    std::vector<std::string> words;  // Sorted.
  };
  using Completer = std::function<Completions(std::string_view before_cursor)>;

  LineEditor(std::string prompt, Completer complete);
  ~LineEditor();
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;

  // Nothing at the end of the input. A signal that interrupts it discards what has been typed.
  std::optional<std::string> Read();

 private:
  static LineEditor& Of(editline* editor);
  unsigned char Complete();
  void Remember(const std::string& line);

  std::string prompt_;
  Completer complete_;
  std::string history_file_;
  editline* editor_;
  struct history* history_;
};

}  // namespace steptape::cli
