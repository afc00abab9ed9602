#pragma once

#include <cstring>
#include <vector>

#include "core/errors.h"
#include "core/text.h"
#include "schema/limits.h"
#include "schema/model.h"
#include "trace_generated.h"

// What the decoders share. Only the schema's own sources may include it.
namespace steptape::tables {

inline Error Malformed(std::string_view what) { return MakeError(ErrorCode::kDamaged, "its {} is malformed", what); }

template <typename Table>
const Table* VerifiedRoot(ByteSpan bytes) {
  constexpr flatbuffers::uoffset_t kMaxDepth = 8;
  if (bytes.size() < sizeof(flatbuffers::uoffset_t) || bytes.size() > kMaxFrameBytes) return nullptr;
  flatbuffers::Verifier verifier(bytes.data(), bytes.size(), kMaxDepth, /*_max_tables=*/bytes.size() / 4);
  return verifier.VerifyBuffer<Table>(nullptr) ? flatbuffers::GetRoot<Table>(bytes.data()) : nullptr;
}

template <typename T>
uint32_t SizeOf(const flatbuffers::Vector<T>* vector) {
  return vector == nullptr ? 0 : vector->size();
}

template <typename... Vectors>
bool AllHaveSize(uint32_t size, const Vectors*... vectors) {
  return ((SizeOf(vectors) == size) && ...);
}

// An element of a vector of scalars or structs. The verifier does not check that these are aligned.
template <typename T>
auto At(const flatbuffers::Vector<T>* vector, size_t index) {
  std::remove_const_t<std::remove_pointer_t<T>> element;
  std::memcpy(&element, vector->Data() + index * sizeof(element), sizeof(element));
  return element;
}

template <typename T>
std::vector<T> Copy(const flatbuffers::Vector<T>* vector) {
  std::vector<T> copy(SizeOf(vector));
  if (!copy.empty()) std::memcpy(copy.data(), vector->Data(), copy.size() * sizeof(T));
  return copy;
}

// Copies text out of a payload. Many fields may share one string, so a small payload could otherwise ask for any amount
// of memory.
class TextReader {
 public:
  std::string operator()(const flatbuffers::String* text) {
    return text != nullptr && Charge(text->size()) ? ValidUtf8({text->c_str(), text->size()}) : "";
  }
  KeyValues operator()(const flatbuffers::Vector<flatbuffers::Offset<fb::KeyValue>>* pairs) {
    KeyValues out;
    for (uint32_t i = 0; i < SizeOf(pairs); ++i)
      out.emplace_back((*this)(pairs->Get(i)->key()), (*this)(pairs->Get(i)->value()));
    return out;
  }
  bool ok() const { return used_ <= 4 * uint64_t{kMaxFrameBytes}; }

 private:
  bool Charge(uint64_t bytes) {
    used_ += bytes;
    return ok();
  }
  uint64_t used_ = 0;
};

inline std::string_view RawTexts(const flatbuffers::Vector<uint8_t>* texts) {
  return texts == nullptr ? "" : std::string_view(reinterpret_cast<const char*>(texts->Data()), texts->size());
}

}  // namespace steptape::tables
