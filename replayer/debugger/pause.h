#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>

namespace steptape {

using Seconds = std::chrono::duration<double>;

// Longer spans count as ten years, which a clock can still add.
inline std::chrono::steady_clock::time_point After(Seconds span) {
  return std::chrono::steady_clock::now() +
         std::chrono::duration_cast<std::chrono::nanoseconds>(std::min<Seconds>(span, std::chrono::years(10)));
}

// Sleeps, unless or until it is asked to stop.
inline void PauseUntil(std::chrono::steady_clock::time_point end, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_until(lock, stop, end, [] { return false; });
}

}  // namespace steptape
