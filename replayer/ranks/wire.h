#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "core/bytes.h"
#include "steptape/result.h"

// Carries requests and replies between the processes of one analysis. They all run the same version, and nothing in
// this form is stored. A struct that is not trivially copyable lists its fields with STEPTAPE_WIRE, in its own
// namespace, and no longer compiles if it gains one.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define STEPTAPE_WIRE(Type, ...)                        \
  [[maybe_unused]] inline auto FieldsOf(Type& value_) { \
    auto& [__VA_ARGS__] = value_;                       \
    return std::tie(__VA_ARGS__);                       \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace steptape {

STEPTAPE_WIRE(Error, code, message)

namespace wire {

// One pass serves both directions. An Archive has `Raw(data, size)`, and `Count(n)`, which returns the stored count.
template <typename Archive, typename T>
void Transfer(Archive& archive, T& value) {
  if constexpr (std::is_empty_v<T>) {
    return;
  } else if constexpr (std::is_trivially_copyable_v<T>) {
    archive.Raw(&value, sizeof(value));
  } else if constexpr (requires { value.resize(0); }) {
    value.resize(archive.Count(value.size()));
    for (auto& item : value) Transfer(archive, item);
  } else if constexpr (requires { value.has_value(); }) {
    if (archive.Count(value.has_value() ? 1 : 0) > 0) Transfer(archive, value ? *value : value.emplace());
  } else {
    std::apply([&](auto&... fields) { (Transfer(archive, fields), ...); }, FieldsOf(value));
  }
}

struct Writer {
  Bytes bytes;
  void Raw(const void* data, size_t size) {
    bytes.resize(bytes.size() + size);
    std::memcpy(bytes.data() + bytes.size() - size, data, size);
  }
  size_t Count(uint64_t count) {
    Raw(&count, sizeof(count));
    return count;
  }
};

struct Reader {
  ByteSpan rest;
  bool ok = true;
  void Raw(void* data, size_t size) {
    ok = ok && size <= rest.size();
    if (!ok) return;
    std::memcpy(data, rest.data(), size);
    rest = rest.subspan(size);
  }
  size_t Count(uint64_t count) {
    Raw(&count, sizeof(count));
    ok = ok && count <= rest.size();
    return ok ? count : 0;
  }
};

template <typename T>
Bytes Pack(Result<T> result) {
  Writer writer;
  std::optional<Error> error = result.ok() ? std::nullopt : std::optional(result.error());
  Transfer(writer, error);
  if (result.ok()) Transfer(writer, *result);
  return std::move(writer.bytes);
}

template <typename T>
Result<T> Unpack(ByteSpan bytes) {
  Reader reader = {bytes};
  std::optional<Error> error;
  T value = {};
  Transfer(reader, error);
  if (!error) Transfer(reader, value);
  if (!reader.ok || !reader.rest.empty()) return Error{ErrorCode::kIo, "a message from another process is malformed"};
  if (error) return *error;
  return value;
}

}  // namespace wire
}  // namespace steptape
