#pragma once

#include <memory>
#include <span>
#include <string>

#include "core/file_system.h"

// A trace in one file: a tar archive of the files of its directory.
namespace steptape {

// Writes these files of `directory` to `archive`, and syncs it.
Status PackTrace(FileSystem& file_system, const std::string& directory, std::span<const std::string> names,
                 WritableFile& archive);

// A read-only file system in which `path` is a directory, or null if it is no archive. An archive that is cut short or
// damaged has the files before that place.
std::unique_ptr<FileSystem> OpenPackedTrace(FileSystem& file_system, const std::string& path);

}  // namespace steptape
