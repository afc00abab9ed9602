#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/bytes.h"
#include "steptape/result.h"

namespace steptape {

class Tensor;

struct WorkerOptions {
  std::string python;                  // An interpreter that has Steptape and the trace's framework.
  std::string package_directory = {};  // Where it finds Steptape if it is not installed.
  std::string trace = {};
  std::vector<std::string> checkpoints = {};  // Files whose tensors may stand in for a snapshot.
  // Called a few times a second during a request, with the steps done and their total, or with zeros. It may throw.
  std::function<void(uint64_t done, uint64_t total)> progress = {};
};

// The Python process that executes steps or drives a cluster, which steptape/_worker.py implements. It starts with the
// first request, and ends with this object. Not thread-safe.
//
// A request is its size in 8 bytes, and then its fields, each ended by a NUL. A reply is a ReplyHead and its bytes.
class Worker {
 public:
  explicit Worker(WorkerOptions options) : options_(std::move(options)) {}
  Worker(const Worker&) = delete;
  ~Worker() { Stop(); }

  // Once the process has failed to start or has died, every request fails in the same way.

  Result<Bytes> Ask(const std::vector<std::string>& fields);
  // Whether it is running, and waits for a request.
  bool is_idle() const { return process_ != 0 && !busy_; }

  // The bytes that executing its step gives, unchecked.
  Result<Bytes> Values(const Tensor& tensor) { return AskAbout("values", tensor, {}); }
  // The fields of an InnerOp, with a NUL between them.
  Result<Bytes> FindInnerOp(const Tensor& buffer) { return AskAbout("origin", buffer, {}); }
  // These two answer in JSON. `dtype` is empty or "float64".
  Result<Bytes> Rerun(uint32_t rank, std::optional<uint32_t> attempt, std::span<const int64_t> steps,
                      const std::string& dtype);
  Result<Bytes> WriteScript(const Tensor& output, const std::string& path) {
    return AskAbout("script", output, {path});
  }

 private:
  struct ReplyHead {
    enum Kind : int64_t { kAnswer = -1, kProgress = -2 };
    int64_t kind;  // Or an ErrorCode, and then the bytes are its message.
    uint64_t size;
  };
  Result<Bytes> AskAbout(const std::string& verb, const Tensor& tensor, std::vector<std::string> more);
  Status Start();
  Result<Bytes> Exchange(const std::vector<std::string>& fields);
  Status Receive(std::span<uint8_t> out);
  Error Died();
  int Stop();

  WorkerOptions options_;
  pid_t process_ = 0;
  pid_t parent_ = 0;
  int socket_ = -1;
  bool busy_ = false;  // An exception has cut a request short.
  std::pair<uint64_t, uint64_t> progress_;
  std::optional<Error> failure_;
};

}  // namespace steptape
