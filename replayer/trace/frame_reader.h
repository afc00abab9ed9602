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
  std::optional<int64_t> step;  // The one that they belonged to, if that is known.
  std::string cause;
  uint32_t attempt = 0;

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

  // The decoded payload of the frame at `offset`, which must be of this kind.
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
  // writer could have left is no gap. If `visit` fails with kDamaged, its frame is a gap too.
  using Visitor = std::function<Status(const FrameHeader& header, uint64_t offset, Bytes stored)>;
  Status Scan(const Visitor& visit, std::vector<Gap>& gaps) const;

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
