// The scripts know no verb or flag. At each Tab they ask `steptape __complete SHELL ...`, which answers with the line
// "paths", or with "words" and a line for each. Nothing on the command line or in an answer is evaluated.
#include <algorithm>
#include <cctype>
#include <cstdio>

#include "tools/cli/completer.h"
#include "tools/cli/verbs.h"

namespace steptape::cli {
namespace {

constexpr const char* kBashScript = R"script(_steptape() {
  local answer
  mapfile -t answer < <("${1/#\~\//$HOME/}" __complete bash "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
  COMPREPLY=("${answer[@]:1}")
  if [[ ${answer[0]-} == paths ]]; then compopt -o default; fi
}
complete -F _steptape steptape
)script";

constexpr const char* kZshScript = R"script(#compdef steptape
_steptape() {
  local -a answer
  local program=${(Q)words[1]} typed=${(Q)PREFIX}
  [[ -n $compstate[quote] ]] && typed=$PREFIX
  answer=("${(@f)$("${program/#\~\//$HOME/}" __complete zsh "${(@Q)words[2,CURRENT-1]}" "$typed" 2>/dev/null)}")
  if [[ $answer[1] == paths ]]; then
    compset -P 1 '--*='
    _files
  else
    shift answer
    _describe steptape answer
  fi
}
if [[ $funcstack[1] == _steptape ]]; then _steptape "$@"; else compdef _steptape steptape; fi
)script";

constexpr const char* kFishScript = R"script(function __steptape_has_words
    set -l words (commandline -opc)
    set -l typed (commandline -ot)
    set -l program (string replace -r '^~/' "$HOME/" -- $words[1])
    set -e words[1]
    type -q -- $program; or return 1
    set -g __steptape_words ($program __complete fish $words "$typed" 2>/dev/null)
    test "$__steptape_words[1]" = words; or return 1
    set -e __steptape_words[1]
end
complete -c steptape -e
complete -c steptape -n __steptape_has_words -f -a '$__steptape_words'
)script";

Result<Exit> PrintScript(const std::string& shell) {
  std::fputs(shell == "bash" ? kBashScript : shell == "zsh" ? kZshScript : kFishScript, stdout);
  return Exit::kClean;
}

// The start of a line, as bash would split it if it expanded nothing.
struct BashLine {
  std::vector<std::string> words = {""};
  char open_quote = 0;
};

BashLine SplitLikeBash(std::string_view text) {
  BashLine line;
  bool in_word = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i], next = i + 1 < text.size() ? text[i + 1] : '\0';
    const bool blank = line.open_quote == 0 && (letter == ' ' || letter == '\t' || letter == '\n');
    const bool escapes = line.open_quote == 0 ||
                         (line.open_quote == '"' && std::string_view("$`\"\\").find(next) != std::string_view::npos);
    if (blank) {
      if (in_word) line.words.emplace_back();
    } else if (letter == '\\' && escapes) {
      line.words.back() += text.substr(++i, 1);
    } else if (line.open_quote == 0 ? letter == '\'' || letter == '"' : letter == line.open_quote) {
      line.open_quote = line.open_quote == 0 ? letter : '\0';
    } else {
      line.words.back() += letter;
    }
    in_word = !blank;
  }
  return line;
}

std::string Escaped(std::string_view text, bool (*needs_it)(unsigned char)) {
  std::string escaped;
  for (const char letter : text) escaped.append(needs_it(letter) ? "\\" : "").push_back(letter);
  return escaped;
}

bool IsSpecialToBash(unsigned char letter) {
  return letter < 0x80 && std::isalnum(letter) == 0 && std::string_view("-_./+,%").find(letter) == std::string::npos;
}

void PrintAnswer(const Offer& offer, const std::vector<std::string>& lines) {
  std::puts(offer.paths ? "paths" : "words");
  for (const std::string& line : lines) std::puts(line.c_str());
}

// Bash splits words at : and = too. It replaces only `tail`, the end of the line, and quotes nothing.
void AnswerBash(std::span<const Command> commands, std::string_view text, std::string_view tail) {
  if (!text.ends_with(tail)) return;
  const BashLine line = SplitLikeBash(text), kept = SplitLikeBash(text.substr(0, text.size() - tail.size()));
  if (kept.words.size() != line.words.size()) return;
  const Offer offer = Complete(commands, std::span(line.words).subspan(1));
  std::vector<std::string> lines;
  for (const Offer::Word& word : offer.words) {
    const std::string rest = word.text.substr(std::min(kept.words.back().size(), word.text.size()));
    if (kept.open_quote == 0) {
      lines.push_back(Escaped(rest, IsSpecialToBash));
    } else if (rest.find_first_of(kept.open_quote == '"' ? "\"$`\\!" : "'") == std::string::npos) {
      lines.push_back(rest);  // Readline would mangle an answer that left the quotes and came back.
    }
  }
  PrintAnswer(offer, lines);
}

}  // namespace

void AnswerShell(std::span<const Command> commands, std::span<const std::string> question) {
  if (question.empty()) return;
  const std::string& shell = question.front();
  if (shell == "bash" && question.size() == 3) return AnswerBash(commands, question[1], question[2]);
  const Offer offer = Complete(commands, question.subspan(1));
  std::vector<std::string> lines;
  for (const auto& [text, description] : offer.words) {
    const auto is_special_to_describe = [](unsigned char letter) { return letter == ':' || letter == '\\'; };
    lines.push_back(shell == "zsh" ? Escaped(text, is_special_to_describe) : text);
    if (!description.empty()) lines.back() += (shell == "zsh" ? ":" : "\t") + description;
  }
  PrintAnswer(offer, lines);
}

Command CompletionCommand() {
  Command command = {.name = "completion",
                     .purpose = "Print a script that makes Tab complete commands, flags and tensor names",
                     .examples =
                         "  source <(steptape completion bash)   # in ~/.bashrc\n"
                         "  source <(steptape completion zsh)    # in ~/.zshrc, after compinit\n"
                         "  steptape completion fish | source    # in ~/.config/fish/config.fish"};
  std::string& shell = command.Runs(PrintScript);
  command.Add("SHELL", shell, "The shell").Required().OneOf({"bash", "zsh", "fish"});
  return command;
}

}  // namespace steptape::cli
