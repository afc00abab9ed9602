#include "core/text.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "core/errors.h"

namespace steptape {
namespace {

template <typename T>
std::optional<T> ParseWhole(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

// The length of the well-formed UTF-8 sequence that `text` starts with, or 0.
size_t Utf8SequenceLength(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  const size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC2 || lead > 0xF4 || text.size() < length) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((static_cast<uint8_t>(text[i]) & 0xC0) != 0x80) return 0;
    code = code << 6 | (static_cast<uint8_t>(text[i]) & 0x3FU);
  }
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < kSmallest[length] || code > 0x10FFFF || surrogate ? 0 : length;
}

// How many bytes at the start of `bytes` are UTF-8. glibc has this conversion built in.
size_t Utf8PrefixSize(std::string_view bytes) {
  iconv_t converter = iconv_open("UTF-8", "UTF-8");
  if (reinterpret_cast<intptr_t>(converter) == -1) throw std::bad_alloc();
  std::string text(bytes.size(), '\0');
  char *in = const_cast<char*>(bytes.data()), *out = text.data();
  size_t unread = bytes.size(), room = text.size();
  iconv(converter, &in, &unread, &out, &room);
  iconv_close(converter);
  return bytes.size() - unread;
}

void ReplaceAll(std::string& text, std::string_view from, std::string_view to) {
  std::string out;
  size_t done = 0;
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, done)) {
    out.append(text, done, at - done).append(to);
    done = at + from.size();
  }
  text = out.append(text, done);
}

// The fewest edits that turn `name` into some part of `candidate`.
size_t DistanceToPart(std::string_view name, std::string_view candidate) {
  std::vector<size_t> row(candidate.size() + 1, 0);
  for (size_t i = 0; i < name.size(); ++i) {
    size_t diagonal = std::exchange(row[0], i + 1);
    for (size_t j = 0; j < candidate.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (name[i] != candidate[j])});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return *std::ranges::min_element(row);
}

}  // namespace

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n\f\v";
  const size_t first = text.find_first_not_of(kSpace);
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::vector<std::string_view> Split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  for (size_t at = 0; (at = text.find_first_of(separators)) != std::string_view::npos; text.remove_prefix(at + 1)) {
    pieces.push_back(text.substr(0, at));
  }
  pieces.push_back(text);
  return pieces;
}

std::string Join(std::span<const std::string> items, std::string_view separator) {
  std::string out;
  for (size_t i = 0; i < items.size(); ++i) out.append(i == 0 ? "" : separator).append(items[i]);
  return out;
}

std::string Lowercase(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return out;
}

std::optional<int64_t> ParseInteger(std::string_view text) { return ParseWhole<int64_t>(text); }
std::optional<double> ParseNumber(std::string_view text) { return ParseWhole<double>(text); }

Result<uint64_t> ParseByteSize(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 10> kUnits = {{{"", 1},
                                                                           {"b", 1},
                                                                           {"kb", 1e3},
                                                                           {"mb", 1e6},
                                                                           {"gb", 1e9},
                                                                           {"tb", 1e12},
                                                                           {"kib", 0x1p10},
                                                                           {"mib", 0x1p20},
                                                                           {"gib", 0x1p30},
                                                                           {"tib", 0x1p40}}};
  const std::string_view trimmed = Trim(text);
  const size_t digits = std::min(trimmed.find_first_not_of("0123456789."), trimmed.size());
  const std::optional<double> number = ParseNumber(trimmed.substr(0, digits));
  const std::string unit = Lowercase(Trim(trimmed.substr(digits)));
  for (const auto& [name, factor] : kUnits) {
    if (number && unit == name && *number * factor < 0x1p63) return static_cast<uint64_t>(*number * factor);
  }
  return Invalid("'{}' is not a size. Write it like 4096, 64MiB or 2GB", text);
}

std::string FormatByteSize(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array<std::string_view, 4> kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

std::string ShellQuoted(std::string_view word) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./:-";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string_view::npos) return std::string(word);
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::string Counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string ValidUtf8(std::string_view text) {
  if (std::ranges::all_of(text, [](char byte) { return static_cast<uint8_t>(byte) < 0x80; })) return std::string(text);
  std::string out;
  out.reserve(text.size());
  while (!text.empty()) {
    const size_t length = Utf8SequenceLength(text);
    out += length == 0 ? "\uFFFD" : text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out;
}

std::string Printable(std::string_view text) {
  const std::string valid = ValidUtf8(text);
  std::string out;
  for (size_t i = 0; i < valid.size(); ++i) {
    const auto byte = static_cast<uint8_t>(valid[i]);
    if (byte == 0xC2 && static_cast<uint8_t>(valid[i + 1]) < 0xA0) {  // U+0080 to U+009F
      out += fmt::format("\\x{:02x}", static_cast<uint8_t>(valid[++i]));
    } else if (byte < 0x20 || byte == 0x7F) {
      out += fmt::format("\\x{:02x}", byte);
    } else {
      out += valid[i];
    }
  }
  return out;
}

Result<std::vector<std::string>> DecodeLines(std::string_view contents) {
  const size_t valid = Utf8PrefixSize(contents);
  std::string text(contents.substr(0, valid));
  ReplaceAll(text, "\uFEFF", "");
  ReplaceAll(text, "\u00A0", " ");
  ReplaceAll(text, "\r\n", "\n");
  const std::vector<std::string_view> lines = Split(text, "\r\n");
  if (valid < contents.size()) return Invalid("it is not UTF-8 text, from line {} on. Save it as UTF-8", lines.size());
  return std::vector<std::string>(lines.begin(), lines.end());
}

std::string Suggest(std::string_view name, std::span<const std::string> candidates) {
  constexpr size_t kShown = 3;
  constexpr size_t kLongestCompared = 256;
  const std::string wanted = Lowercase(name.substr(0, kLongestCompared));
  std::vector<std::tuple<size_t, size_t, std::string_view>> ranked;
  ranked.reserve(candidates.size());
  for (const std::string& candidate : candidates) {
    ranked.emplace_back(DistanceToPart(wanted, Lowercase(candidate)), candidate.size(), candidate);
  }
  std::ranges::sort(ranked);
  ranked.erase(std::unique(ranked.begin(), ranked.end()), ranked.end());
  const size_t shown = std::min(kShown, ranked.size());
  std::string out;
  for (size_t i = 0; i < shown; ++i) {
    out.append(i == 0 ? " Did you mean " : i + 1 == shown ? " or " : ", ").append(std::get<2>(ranked[i]));
  }
  return out.empty() ? out : out + "?";
}

}  // namespace steptape
