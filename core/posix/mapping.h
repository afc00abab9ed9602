#pragma once

#include "core/file_system.h"
#include "core/posix/descriptor.h"

namespace steptape {

// `file` is open for reading and writing, and holds `contents`.
std::unique_ptr<MappedFile> Map(Descriptor file, ByteSpan contents);

}  // namespace steptape
