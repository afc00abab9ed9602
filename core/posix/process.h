#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace steptape {

// Names a process in a way that no other process of any machine shares, even after its id has been reused. It is "" if
// the process does not exist.
std::string ProcessIdentity(int process_id);

enum class ProcessState { kAlive, kGone, kOnAnotherMachine };
// A process in another container counts as on another machine.
ProcessState StateOfProcess(std::string_view identity);

// The resident memory of this process that it does not share or map from a file. It is 0 if /proc cannot be read.
uint64_t PrivateResidentBytes();

// Tells a file from its copies, on one machine. It is "" if the file does not exist.
std::string FileIdentity(const std::string& path);

}  // namespace steptape
