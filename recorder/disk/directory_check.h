#pragma once

#include <string>

#include "core/file_system.h"

namespace steptape {

// Tries whether `directory`, which need not exist yet, can hold a trace. It leaves nothing behind. A full disk passes.
Status CheckDirectory(FileSystem& file_system, const std::string& directory);

}  // namespace steptape
