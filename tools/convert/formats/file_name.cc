#include "tools/convert/formats/file_name.h"

#include <fmt/core.h>

#include <charconv>

#include "core/hash.h"
#include "core/text.h"

namespace steptape::convert {
namespace {

constexpr std::string_view kDigits = "0123456789";

bool IsDigit(char c) { return c >= '0' && c <= '9'; }
bool IsPlain(char c) {
  return IsDigit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '.' || c == '_' || c == '-';
}

bool IsReserved(std::string_view name) {
  const std::string base = Lowercase(name.substr(0, name.find('.')));
  const bool port = base.size() == 4 && IsDigit(base[3]) && (base.starts_with("com") || base.starts_with("lpt"));
  return port || base == "con" || base == "prn" || base == "aux" || base == "nul";
}

// Takes a run of digits off the front, and gives it without its leading zeros.
std::string_view TakeNumber(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of(kDigits));
  text.remove_prefix(digits.size());
  return digits.substr(std::min(digits.find_first_not_of('0'), digits.size()));
}

}  // namespace

std::string SafeFileName(std::string_view name) {
  constexpr size_t kLongest = 160, kHashDigits = 16;
  std::string safe;
  for (const char c : name) {
    const bool bad_start = safe.empty() && (c == '.' || c == '-' || IsReserved(name));
    safe += IsPlain(c) && !bad_start ? std::string(1, c) : fmt::format("%{:02X}", static_cast<uint8_t>(c));
  }
  if (safe.size() <= kLongest) return safe;
  return fmt::format("{}~{:016x}", safe.substr(0, kLongest - kHashDigits - 1), Checksum(BytesOfText(name)));
}

std::string NameOfFile(std::string_view stem) {
  std::string name;
  for (size_t i = 0; i < stem.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = stem.data() + i + 1;
    const bool escape =
        stem[i] == '%' && i + 2 < stem.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    name += escape ? static_cast<char>(byte) : stem[i];
    i += escape ? 2 : 0;
  }
  return ValidUtf8(name);
}

bool NaturallyBefore(std::string_view a, std::string_view b) {
  std::string_view x = a, y = b;
  while (!x.empty() && !y.empty()) {
    if (IsDigit(x[0]) && IsDigit(y[0])) {
      const std::string_view ours = TakeNumber(x), theirs = TakeNumber(y);
      if (ours != theirs) return std::pair(ours.size(), ours) < std::pair(theirs.size(), theirs);
    } else if (x[0] != y[0]) {
      return x[0] < y[0];
    } else {
      x.remove_prefix(1);
      y.remove_prefix(1);
    }
  }
  return x.empty() && y.empty() ? a < b : x.empty();
}

}  // namespace steptape::convert
