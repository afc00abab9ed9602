#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/file_system.h"
#include "schema/files.h"
#include "schema/frame.h"

namespace steptape {

// Bytes of a trace that cannot be used.
struct Gap {
  std::string file;
  uint64_t offset = 0;
  uint64_t size = 0;
  std::vector<int64_t> steps;  // Those that it costs something, as far as is known. Ascending.
  std::string cause;
  uint32_t attempt = 0;
  bool one_frame = false;   // Its header is sound, so it holds nothing else.
  bool holds_steps = true;  // False for a file that only describes them.

  // Nothing for a ledger.
  std::optional<FileName> name() const { return ParseFileName(std::string_view(file).substr(file.rfind('/') + 1)); }
  void AddStep(int64_t step);
  std::string Describe() const;
};

// Reads the frames of one file.
class FrameReader {
 public:
  // Fails if the file cannot be opened or is from a newer version. A damaged header is only a gap.
  static Result<std::shared_ptr<const FrameReader>> Open(FileSystem& file_system, const std::string& path,
                                                         FileKind kind);
  FrameReader(std::string path, std::unique_ptr<ReadableFile> file) : path_(std::move(path)), file_(std::move(file)) {}

  const std::string& path() const { return path_; }
  uint64_t size() const { return file_->size(); }
  const std::optional<Gap>& header_gap() const { return header_gap_; }

  struct Stored {
    FrameHeader header;
    Bytes payload;
  };
  // The frame at `offset`, which must be of this kind. Its payload is not checked yet.
  Result<Stored> ReadStored(uint64_t offset, FrameKind kind) const;
  // Its decoded payload.
  Result<Bytes> Read(uint64_t offset, FrameKind kind) const;
  // Reads a frame and passes it through `decode`. Errors name the file and the offset.
  template <typename T>
  Result<T> Read(uint64_t offset, FrameKind kind, Result<T> (*decode)(ByteSpan)) const {
    const Result<Bytes> payload = Read(offset, kind);
    if (!payload.ok()) return payload.error();
    Result<T> decoded = decode(*payload);
    if (!decoded.ok()) return At(offset, decoded.error());
    return decoded;
  }

  // Visits every whole frame, with its stored payload, and adds what lies between them to `gaps`. An end that a dying
  // writer could have left is no gap. If `visit` fails with kDamaged, its frame is a gap too. Returns the offset at
  // which the next frame would begin, from which a later scan can go on. Frames that `wanted` refuses are not read.
  using Visitor = std::function<Status(const FrameHeader& header, uint64_t offset, Bytes stored)>;
  Result<uint64_t> Scan(const Visitor& visit, std::vector<Gap>& gaps, uint64_t from = sizeof(FileHeader),
                        const std::function<bool(const FrameHeader&)>& wanted = {}) const;

  Error At(uint64_t offset, const Error& error) const;

 private:
  Result<std::optional<FrameHeader>> HeaderAt(uint64_t offset) const;
  Result<Bytes> StoredPayload(const FrameHeader& header, uint64_t offset) const;
  struct Search {
    uint64_t next;  // The next valid header, or the end of the file.
    bool only_zeros;
  };
  Result<Search> FindHeaderFrom(uint64_t offset) const;

  std::string path_;
  std::unique_ptr<ReadableFile> file_;
  std::optional<Gap> header_gap_;
};

}  // namespace steptape
