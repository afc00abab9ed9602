#pragma once

#include <string>
#include <vector>

namespace steptape::python {

// Code in files that begin with one of these is not the user's. Call it once, before NearestSourceLine.
void SetLibraryPrefixes(std::vector<std::string> prefixes);

// The calling thread's nearest "file:line" in the user's code, or "". The text is never freed. It takes the GIL only
// for a line that it has not seen before.
const char* NearestSourceLine() noexcept;

}  // namespace steptape::python
