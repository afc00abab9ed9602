#pragma once

#include <memory>
#include <string>
#include <utility>
#include <variant>

namespace steptape {

enum class ErrorCode {
  kInvalidArgument,  // The caller passed something malformed.
  kNotFound,         // No such file, step or name.
  kAlreadyExists,
  kIo,
  kDamaged,      // Stored bytes failed a checksum or make no sense.
  kUnsupported,  // Written by a newer version.
  kNotRecorded,  // The run had it, the trace does not.
  kUnavailable,  // A peer is absent or went away.
  kNoSpace,      // On the disk, or in the budget.
};

// `message` is written for people: it names the file, the cause and, where there is one, the way out.
struct Error {
  ErrorCode code;
  std::string message;
};

// Success, or an Error. Success allocates nothing.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(Error error) : error_(std::make_shared<const Error>(std::move(error))) {}

  bool ok() const { return error_ == nullptr; }
  // Requires !ok().
  const Error& error() const { return *error_; }

 private:
  std::shared_ptr<const Error> error_;
};

// A T, or the Error that prevented it. Dereferencing requires ok(), and error() requires !ok().
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : state_(std::in_place_index<0>, std::move(value)) {}
  Result(Error error) : state_(std::in_place_index<1>, std::move(error)) {}

  bool ok() const { return state_.index() == 0; }
  const Error& error() const { return std::get<1>(state_); }

  T& operator*() & { return std::get<0>(state_); }
  const T& operator*() const& { return std::get<0>(state_); }
  T&& operator*() && { return std::get<0>(std::move(state_)); }
  T* operator->() { return &std::get<0>(state_); }
  const T* operator->() const { return &std::get<0>(state_); }

 private:
  std::variant<T, Error> state_;
};

}  // namespace steptape
