#pragma once

#include <protozero/pbf_reader.hpp>
#include <string_view>
#include <vector>

#include "core/errors.h"

// Protocol buffers without generated code, so that tensors are read where they lie, in files of any size.
namespace steptape::convert::proto {

using Reader = protozero::pbf_reader;

inline Reader Over(std::string_view bytes) { return {bytes.data(), bytes.size()}; }

inline std::string_view Text(Reader& reader) {
  const protozero::data_view view = reader.get_view();
  return {view.data(), view.size()};
}

// Calls `visit` with each value of a field of messages or text.
template <typename Visitor>
void ForEach(std::string_view message, uint32_t field, const Visitor& visit) {
  for (Reader reader = Over(message); reader.next(field, protozero::pbf_wire_type::length_delimited);)
    visit(Text(reader));
}

// The last value of such a field, or "".
inline std::string_view TextOf(std::string_view message, uint32_t field) {
  std::string_view last;
  ForEach(message, field, [&](std::string_view text) { last = text; });
  return last;
}

inline int64_t NumberOf(std::string_view message, uint32_t field, int64_t absent = 0) {
  for (Reader reader = Over(message); reader.next(field, protozero::pbf_wire_type::varint);)
    absent = reader.get_int64();
  return absent;
}

// Packed or not.
inline std::vector<int64_t> NumbersOf(std::string_view message, uint32_t field) {
  std::vector<int64_t> numbers;
  for (Reader reader = Over(message); reader.next(field);) {
    if (reader.wire_type() == protozero::pbf_wire_type::varint) {
      numbers.push_back(reader.get_int64());
    } else if (reader.wire_type() == protozero::pbf_wire_type::length_delimited) {
      for (const int64_t number : reader.get_packed_int64()) numbers.push_back(number);
    } else {
      reader.skip();
    }
  }
  return numbers;
}

// All of the above throw on bytes that are no message. This turns that into an error.
template <typename Parse>
auto Guarded(std::string_view what, const Parse& parse) -> decltype(parse()) {
  try {
    return parse();
  } catch (const protozero::end_of_buffer_exception&) {
    return Invalid("it is cut short, or is no {}", what);
  } catch (const protozero::exception&) {
    return Invalid("it is damaged, or is no {}", what);
  }
}

}  // namespace steptape::convert::proto
