#pragma once

#include <fmt/core.h>

#include <utility>

#include "steptape/result.h"

namespace steptape {

template <typename... Args>
Error MakeError(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

template <typename... Args>
Error Invalid(fmt::format_string<Args...> format, Args&&... args) {
  return MakeError(ErrorCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

// `error`, with "<context>: " before its message.
inline Error Within(std::string_view context, const Error& error) {
  return MakeError(error.code, "{}: {}", context, error.message);
}

}  // namespace steptape

// Returns the error of a Status or a Result from the calling function.
#define STEPTAPE_TRY(...)                                                              \
  do {                                                                                 \
    if (const auto& outcome_ = (__VA_ARGS__); !outcome_.ok()) return outcome_.error(); \
  } while (false)

// `STEPTAPE_ASSIGN(auto x, F());` unwraps a Result, or returns its error.
#define STEPTAPE_ASSIGN(target, ...) STEPTAPE_ASSIGN_VIA(STEPTAPE_JOIN(result_, __LINE__), target, __VA_ARGS__)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define STEPTAPE_ASSIGN_VIA(result, target, ...) \
  auto result = (__VA_ARGS__);                   \
  if (!result.ok()) return result.error();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define STEPTAPE_JOIN(a, b) STEPTAPE_JOIN_EXPANDED(a, b)
#define STEPTAPE_JOIN_EXPANDED(a, b) a##b
