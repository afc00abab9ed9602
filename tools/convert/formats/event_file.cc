#include "tools/convert/formats/event_file.h"

#include <png.h>

#include <array>
#include <bit>
#include <protozero/pbf_writer.hpp>

#include "core/errors.h"

namespace steptape::convert {
namespace {

using Writer = protozero::pbf_writer;

// CRC-32C, rotated and offset as the format has it.
uint32_t MaskedCrc(ByteSpan bytes) {
  static constexpr std::array<uint32_t, 256> kTable = [] {
    std::array<uint32_t, 256> table = {};
    for (uint32_t i = 0; i < table.size(); ++i) {
      table[i] = i;
      for (int bit = 0; bit < 8; ++bit) table[i] = (table[i] >> 1) ^ ((table[i] & 1) != 0 ? 0x82F63B78 : 0);
    }
    return table;
  }();
  uint32_t crc = ~uint32_t{0};
  for (const uint8_t byte : bytes) crc = (crc >> 8) ^ kTable[(crc ^ byte) & 0xff];
  return std::rotr(~crc, 15) + 0xA282EAD8;
}

std::string Framed(std::string_view event) {
  const uint64_t length = event.size();
  std::string record;
  for (const ByteSpan part : {BytesOf(length), BytesOfText(event)}) {
    const uint32_t crc = MaskedCrc(part);
    record.append(part.begin(), part.end()).append(BytesOf(crc).begin(), BytesOf(crc).end());
  }
  return record;
}

// A message with a tag as its first field, and whatever `fill` adds.
template <typename Fill>
std::string Tagged(std::string_view tag, const Fill& fill) {
  std::string value;
  Writer writer(value);
  writer.add_string(1, tag.data(), tag.size());
  fill(writer);
  return value;
}

}  // namespace

std::string ScalarValue(std::string_view tag, double value) {
  return Tagged(tag, [&](Writer& writer) { writer.add_float(2, static_cast<float>(value)); });
}

std::string HistogramValue(std::string_view tag, const Histogram& histogram) {
  return Tagged(tag, [&](Writer& value) {
    Writer writer(value, 5);
    for (uint32_t field = 1;
         const double number : {histogram.min, histogram.max, histogram.count, histogram.sum, histogram.sum_of_squares})
      writer.add_double(field++, number);
    writer.add_packed_double(6, histogram.right_edges.begin(), histogram.right_edges.end());
    writer.add_packed_double(7, histogram.counts.begin(), histogram.counts.end());
  });
}

Result<std::string> ImageValue(std::string_view tag, int64_t height, int64_t width, int64_t channels, ByteSpan pixels) {
  png_image image = {};
  image.version = PNG_IMAGE_VERSION;
  image.height = height;
  image.width = width;
  image.format = channels == 1 ? PNG_FORMAT_GRAY : channels == 3 ? PNG_FORMAT_RGB : PNG_FORMAT_RGBA;
  png_alloc_size_t size = 2 * pixels.size() + height + 1024;  // More than deflate can make of them.
  std::string png(size, '\0');
  if (png_image_write_to_memory(&image, png.data(), &size, 0, pixels.data(), 0, nullptr) == 0)
    return Invalid("it makes no PNG: {}", static_cast<const char*>(image.message));
  return Tagged(tag, [&](Writer& value) {
    Writer writer(value, 4);
    for (uint32_t field = 1; const int64_t number : {height, width, channels}) writer.add_int64(field++, number);
    writer.add_bytes(4, png.data(), size);
  });
}

std::string VersionRecord(double seconds) {
  std::string event;
  Writer writer(event);
  writer.add_double(1, seconds);
  writer.add_string(3, "brain.Event:2");
  return Framed(event);
}

std::string SummaryRecord(double seconds, int64_t step, std::string_view value) {
  std::string event;
  Writer writer(event);
  writer.add_double(1, seconds);
  writer.add_int64(2, step);
  Writer(writer, 5).add_message(1, value.data(), value.size());
  return Framed(event);
}

}  // namespace steptape::convert
