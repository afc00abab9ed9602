#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "step_memory.h"

namespace steptape::probe {

// One step, as the threads that take part in it share it. Its memory is reached only through a Lock.
class Tape {
 public:
  class Lock;
  Tape(const Host& host, const StepSettings& settings);

  const StepSettings& settings() const { return settings_; }
  bool listening() const { return listening_.load(std::memory_order_relaxed); }
  // These three are as the last Lock left them.
  bool rerunnable() const { return rerunnable_.load(std::memory_order_relaxed); }
  bool awaits_results() const { return awaits_results_.load(std::memory_order_relaxed); }
  bool watches() const { return watches_.load(std::memory_order_relaxed); }
  void Listen(bool on) { listening_.store(on, std::memory_order_relaxed); }
  // Returns the first error of a strict recorder, or null.
  const char* End();

 private:
  const Host& host_;
  const StepSettings settings_;
  std::atomic<bool> listening_ = true;
  std::atomic<bool> rerunnable_ = false;
  std::atomic<bool> awaits_results_ = false;
  std::atomic<bool> watches_ = false;
  std::mutex mutex_;
  std::unique_ptr<StepMemory> memory_;
  bool has_ended_ = false;
  std::string error_;
};

// Locks a tape. If it converts to false the step has ended, and its memory is gone. Nothing may wait for the GIL while
// a tape is locked, so what needs the GIL is put off until the unlock.
class Tape::Lock {
 public:
  explicit Lock(Tape& tape)
      : tape_(tape), lock_(tape.mutex_), memory_(tape.has_ended_ ? nullptr : tape.memory_.get()) {}
  ~Lock();

  explicit operator bool() const { return memory_ != nullptr; }
  StepMemory& operator*() const { return *memory_; }
  StepMemory* operator->() const { return memory_; }

 private:
  Tape& tape_;
  std::unique_lock<std::mutex> lock_;
  StepMemory* const memory_;
};

}  // namespace steptape::probe
