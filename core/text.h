#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "steptape/result.h"

namespace steptape {

std::string_view Trim(std::string_view text);
// Cuts at any character of `separators`, keeping empty pieces.
std::vector<std::string_view> Split(std::string_view text, std::string_view separators);
std::string Join(std::span<const std::string> items, std::string_view separator);
std::string Lowercase(std::string_view text);
// "layers.0" for "layers.0.mlp", and "" for a path without a dot.
constexpr std::string_view ParentPath(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

// Each takes the whole of `text` or nothing, in any locale.
std::optional<int64_t> ParseInteger(std::string_view text);
std::optional<double> ParseNumber(std::string_view text);

// "4096", "64MiB", "1.5 GB".
Result<uint64_t> ParseByteSize(std::string_view text);
std::string FormatByteSize(uint64_t bytes);

// `word` as a shell would need it.
std::string ShellQuoted(std::string_view word);

// "1 step", "2 steps".
std::string Counted(uint64_t count, std::string_view noun);

// `text` with each byte that is not valid UTF-8 replaced by U+FFFD.
std::string ValidUtf8(std::string_view text);
// `text` as valid UTF-8 with its control characters escaped, so that it cannot steer a terminal.
std::string Printable(std::string_view text);
// The lines of a UTF-8 file, with or without a byte-order mark, with any line ending, and with no-break spaces for
// spaces. The error for another encoding lacks the file's name.
Result<std::vector<std::string>> DecodeLines(std::string_view contents);

// " Did you mean a, b or c?" with the candidates nearest to `name`, or "" if there are none.
std::string Suggest(std::string_view name, std::span<const std::string> candidates);

}  // namespace steptape
