#pragma once

#include <string>
#include <string_view>

namespace steptape::convert {

// What the export of arrays writes beside them.
inline constexpr std::string_view kIndexFile = "index.csv";

// A name that means nothing to any file system or shell. Each byte but letters, digits and . _ - becomes %XX, as do a
// leading . or - and the start of a name that Windows reserves. A long one is cut, and ends in ~ and a hash.
std::string SafeFileName(std::string_view name);
// Undoes the escapes.
std::string NameOfFile(std::string_view stem);

// Orders names as people do: step_9 before step_10.
bool NaturallyBefore(std::string_view a, std::string_view b);

}  // namespace steptape::convert
