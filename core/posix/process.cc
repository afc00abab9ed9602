#include "core/posix/process.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "core/text.h"

namespace steptape {
namespace {

std::string FirstLineOf(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

// Process ids are unique within one boot of one kernel, and one PID namespace.
std::string SpaceOfProcessIds() {
  return FirstLineOf("/proc/sys/kernel/random/boot_id") + "/" + FileIdentity("/proc/self/ns/pid");
}

}  // namespace

std::string ProcessIdentity(int process_id) {
  constexpr size_t kState = 1, kStartTime = 20;  // Of the fields that follow the command's name. See proc(5).
  const std::string line = FirstLineOf(fmt::format("/proc/{}/stat", process_id));
  const std::vector<std::string_view> fields = Split(std::string_view(line).substr(line.rfind(')') + 1), " ");
  if (fields.size() <= kStartTime || fields[kState] == "Z" || fields[kState] == "X") return "";
  return fmt::format("{} {} {}", SpaceOfProcessIds(), process_id, fields[kStartTime]);
}

ProcessState StateOfProcess(std::string_view identity) {
  const std::vector<std::string_view> parts = Split(identity, " ");
  if (parts.size() != 3 || parts[0] != SpaceOfProcessIds()) return ProcessState::kOnAnotherMachine;
  const bool alive = ProcessIdentity(static_cast<int>(ParseInteger(parts[1]).value_or(0))) == identity;
  return alive ? ProcessState::kAlive : ProcessState::kGone;
}

uint64_t PrivateResidentBytes() {
  uint64_t size = 0, resident = 0, shared = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> shared;
  return (resident - shared) * static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
}

std::string FileIdentity(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? fmt::format("{}:{}", status.st_dev, status.st_ino) : "";
}

}  // namespace steptape
