#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace steptape {

// Puts this thread in the default floating-point mode for a scope. Training jobs often flush subnormals to zero, which
// would make them count as zeros, and some trap on NaN.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : saved_(Get()) {
    if (differs()) Set(kDefault);
  }
  ~DefaultFloatMode() {
    if (differs()) Set(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint32_t kDefault = 0x1F80;
  static constexpr uint32_t kStatusFlags = 0x3F;
  static uint32_t Get() { return _mm_getcsr(); }
  static void Set(uint32_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint32_t kDefault = 0;
  static constexpr uint32_t kStatusFlags = 0;
  static uint32_t Get() { return __builtin_aarch64_get_fpcr(); }
  static void Set(uint32_t mode) { __builtin_aarch64_set_fpcr(mode); }
#else
#error "Steptape supports x86-64 and AArch64"
#endif
  bool differs() const { return (saved_ & ~kStatusFlags) != kDefault; }

  uint32_t saved_;
};

}  // namespace steptape
