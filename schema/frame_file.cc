#include "schema/frame_file.h"

#include "core/errors.h"
#include "core/text.h"
#include "schema/limits.h"

namespace steptape {

Result<uint64_t> FrameFile::Add(const Frame& frame, FrameHeader* header) {
  if (frame.payload.size() > kMaxFrameBytes) {
    return Invalid("step {} needs a frame of {}, and the limit is {}", frame.step, FormatByteSize(frame.payload.size()),
                   FormatByteSize(kMaxFrameBytes));
  }
  if (size() == 0) {
    const FileHeader start = MakeFileHeader(name_.kind);
    buffer_.assign(BytesOf(start).begin(), BytesOf(start).end());
  }
  const uint64_t offset = size();
  const FrameHeader added = encoder_.Append(frame, offset, buffer_);
  if (header != nullptr) *header = added;
  return offset;
}

Status FrameFile::Flush() {
  if (buffer_.empty()) return {};
  if (file_ == nullptr) {
    STEPTAPE_ASSIGN(file_, destination_.Create(name_));
  }
  STEPTAPE_TRY(file_->Append(buffer_));
  written_ += buffer_.size();
  buffer_.clear();
  return {};
}

Status FrameFile::Sync() { return std::exchange(synced_, written_) == written_ ? Status() : file_->Sync(); }

Status FrameFile::Close() {
  STEPTAPE_TRY(Flush());
  return file_ == nullptr ? Status() : file_->Close();
}

}  // namespace steptape
