#include "schema/frame_reader.h"

#include <algorithm>
#include <cstring>

#include "core/errors.h"
#include "core/step_set.h"

namespace steptape {
namespace {

template <typename T>
Result<T> ReadStruct(const ReadableFile& file, uint64_t offset) {
  T object{};
  STEPTAPE_TRY(file.ReadAt(offset, {reinterpret_cast<uint8_t*>(&object), sizeof(T)}));
  return object;
}

}  // namespace

void Gap::AddStep(int64_t step) {
  const auto place = std::ranges::lower_bound(steps, step);
  if (place == steps.end() || *place != step) steps.insert(place, step);
}

std::string Gap::Describe() const {
  const std::string bytes = size == 0 ? "" : fmt::format(", bytes {}-{}", offset, offset + size - 1);
  const std::string of_step =
      steps.empty() ? "" : fmt::format(" (step{} {})", steps.size() > 1 ? "s" : "", FormatSteps(steps));
  return fmt::format("{}{}{}: {}", file, bytes, of_step, cause);
}

Result<std::shared_ptr<const FrameReader>> FrameReader::Open(FileSystem& file_system, const std::string& path,
                                                             FileKind kind) {
  STEPTAPE_ASSIGN(std::unique_ptr<ReadableFile> file, file_system.Open(path));
  auto reader = std::make_shared<FrameReader>(path, std::move(file));
  if (reader->size() >= sizeof(FileHeader)) {
    STEPTAPE_ASSIGN(const FileHeader header, ReadStruct<FileHeader>(*reader->file_, 0));
    if (const Status valid = CheckFileHeader(header, kind); !valid.ok()) {
      if (valid.error().code != ErrorCode::kDamaged)
        return Within(fmt::format("cannot read '{}'", path), valid.error());
      reader->header_gap_ = Gap{path, 0, sizeof(FileHeader), {}, valid.error().message};
    }
  }
  return {std::move(reader)};
}

Error FrameReader::At(uint64_t offset, const Error& error) const {
  return Within(fmt::format("cannot read the frame at byte {} of '{}'", offset, path_), error);
}

Result<std::optional<FrameHeader>> FrameReader::HeaderAt(uint64_t offset) const {
  STEPTAPE_ASSIGN(const FrameHeader header, ReadStruct<FrameHeader>(*file_, offset));
  return header.IsValidAt(offset) ? std::optional(header) : std::nullopt;
}

Result<Bytes> FrameReader::StoredPayload(const FrameHeader& header, uint64_t offset) const {
  Bytes stored(header.stored_size);
  STEPTAPE_TRY(file_->ReadAt(offset + sizeof(FrameHeader), stored));
  return stored;
}

Result<FrameReader::Stored> FrameReader::ReadStored(uint64_t offset, FrameKind kind) const {
  const auto damaged = [&](const char* cause) { return At(offset, {ErrorCode::kDamaged, cause}); };
  if (offset > size() || size() - offset < sizeof(FrameHeader)) return damaged("the file is cut before it");
  STEPTAPE_ASSIGN(const std::optional<FrameHeader> header, HeaderAt(offset));
  if (!header || header->kind != kind) return damaged("its header is damaged");
  if (size() - offset < sizeof(FrameHeader) + header->stored_size) return damaged("the file is cut inside it");
  STEPTAPE_ASSIGN(Bytes stored, StoredPayload(*header, offset));
  return Stored{*header, std::move(stored)};
}

Result<Bytes> FrameReader::Read(uint64_t offset, FrameKind kind) const {
  STEPTAPE_ASSIGN(Stored stored, ReadStored(offset, kind));
  Result<Bytes> payload = DecodePayload(stored.header, std::move(stored.payload));
  if (!payload.ok()) return At(offset, payload.error());
  return payload;
}

Result<FrameReader::Search> FrameReader::FindHeaderFrom(uint64_t offset) const {
  constexpr uint64_t kWindow = 64 << 10;
  Search search = {size(), true};
  Bytes window;
  for (; offset < size(); offset += kWindow) {
    window.resize(std::min(kWindow + sizeof(FrameHeader), size() - offset));
    STEPTAPE_TRY(file_->ReadAt(offset, window));
    for (uint64_t at = 0; at + sizeof(FrameHeader) <= window.size(); at += kFrameAlignment) {
      FrameHeader header{};
      std::memcpy(&header, window.data() + at, sizeof(header));
      if (header.IsValidAt(offset + at)) return Search{offset + at, false};
    }
    search.only_zeros = search.only_zeros && std::ranges::all_of(window, [](uint8_t byte) { return byte == 0; });
  }
  return search;
}

Result<uint64_t> FrameReader::Scan(const Visitor& visit, std::vector<Gap>& gaps, uint64_t from,
                                   const std::function<bool(const FrameHeader&)>& wanted) const {
  uint64_t offset = from;
  while (offset + sizeof(FrameHeader) <= size()) {
    STEPTAPE_ASSIGN(const std::optional<FrameHeader> header, HeaderAt(offset));
    if (!header) {
      STEPTAPE_ASSIGN(const Search search, FindHeaderFrom(offset));
      if (search.only_zeros) break;
      gaps.push_back({path_, offset, search.next - offset, {}, "these bytes hold no valid frame"});
      offset = search.next;
      continue;
    }
    if (size() - offset < sizeof(FrameHeader) + header->stored_size) break;
    if (wanted && !wanted(*header)) {
      offset += header->frame_size();
      continue;
    }
    STEPTAPE_ASSIGN(Bytes stored, StoredPayload(*header, offset));
    Status status = CheckPayload(*header, stored);
    if (status.ok()) status = visit(*header, offset, std::move(stored));
    if (!status.ok()) {
      if (status.error().code != ErrorCode::kDamaged) return At(offset, status.error());
      const bool of_a_step = header->kind >= FrameKind::kProgram && header->kind <= FrameKind::kCommit;
      gaps.push_back({path_, offset, header->frame_size(),
                      of_a_step ? std::vector{header->step} : std::vector<int64_t>(),
                      "a frame is damaged: " + status.error().message});
      gaps.back().one_frame = true;
    }
    offset += header->frame_size();
  }
  return offset;
}

}  // namespace steptape
