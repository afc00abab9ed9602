#pragma once

#include <functional>
#include <vector>

#include "core/bytes.h"
#include "schema/model.h"
#include "trace_generated.h"

// What the encoders share. Only the schema's own sources may include it.
namespace steptape::tables {

using Builder = flatbuffers::FlatBufferBuilder;
template <typename T>
using VectorOffset = flatbuffers::Offset<flatbuffers::Vector<T>>;

// One field of every item, as a vector of T.
template <typename T, typename Items, typename Field>
VectorOffset<T> Column(Builder& builder, const Items& items, const Field& field) {
  T* column = nullptr;
  const auto offset = builder.CreateUninitializedVector(items.size(), &column);
  for (const auto& item : items) *column++ = static_cast<T>(std::invoke(field, item));
  return offset;
}

template <typename Item, typename Make>
auto Tables(Builder& builder, const std::vector<Item>& items, const Make& make) {
  std::vector<decltype(make(items[0]))> offsets;
  offsets.reserve(items.size());
  for (const Item& item : items) offsets.push_back(make(item));
  return builder.CreateVector(offsets);
}

inline auto EncodeKeyValues(Builder& builder, const KeyValues& pairs) {
  return Tables(builder, pairs, [&](const auto& pair) {
    const auto key = builder.CreateString(pair.first);
    return fb::CreateKeyValue(builder, key, builder.CreateString(pair.second));
  });
}

template <typename T>
Bytes Finish(Builder& builder, flatbuffers::Offset<T> root) {
  builder.Finish(root);
  return {builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize()};
}

inline VectorOffset<uint8_t> EncodeTexts(Builder& builder, std::string_view texts) {
  return builder.CreateVector(reinterpret_cast<const uint8_t*>(texts.data()), texts.size());
}

}  // namespace steptape::tables
