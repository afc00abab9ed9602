#pragma once

#include <cstdint>
#include <string>

namespace steptape::python {

// An interpreter closes its recorder before it shows its exit status. If this process exits with a status other than 0,
// that becomes the ending of the attempt, unless it has one that is not to be replaced. Call it after the attempt has
// been closed.
void NoteExitStatusLater(std::string directory, uint32_t rank, uint32_t attempt, bool replaces_ending);

}  // namespace steptape::python
