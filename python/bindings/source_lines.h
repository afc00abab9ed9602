#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

#include "steptape/recorder_c.h"

namespace steptape::python {

// Code in files that begin with one of `framework` is passed over. Code in one of `installed`, or in a site-packages
// folder, is not the user's own. Call it once, with the GIL, before NearestSourceLine.
void SetLibraryPrefixes(std::vector<std::string> framework, std::vector<std::string> installed,
                        nanobind::callable text_of_line);

// The calling thread's nearest "file:line" outside the framework, or "". The text is never freed. It takes the GIL only
// for a line that it has not seen before.
const char* NearestSourceLine() noexcept;

// The same for a line that is known without a frame. `fused` is as in steptape_lines.
const char* LastingSourceLine(std::string source, std::string text, std::string user_source, std::string user_text,
                              std::string fused);

// What goes with a result of those two, which it knows by its address. Null for any other text.
const steptape_lines* LinesOf(const char* source) noexcept;

// Whether code in this file is the user's own.
bool IsUsersFile(std::string_view path);

}  // namespace steptape::python
