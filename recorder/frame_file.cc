#include "recorder/frame_file.h"

#include "core/errors.h"
#include "core/text.h"
#include "schema/limits.h"

namespace steptape {

Result<uint64_t> FrameFile::Add(const Frame& frame) {
  if (frame.payload.size() > kMaxFrameBytes) {
    return Invalid("step {} needs a frame of {}, and the limit is {}", frame.step, FormatByteSize(frame.payload.size()),
                   FormatByteSize(kMaxFrameBytes));
  }
  if (size() == 0) {
    const FileHeader header = MakeFileHeader(name_.kind);
    buffer_.assign(BytesOf(header).begin(), BytesOf(header).end());
  }
  const uint64_t offset = size();
  encoder_.Append(frame, offset, buffer_);
  return offset;
}

Status FrameFile::Flush() {
  if (buffer_.empty()) return {};
  if (file_ == nullptr) {
    STEPTAPE_ASSIGN(file_, destination_.file_system.Create(destination_.directory + "/" + Format(name_)));
  }
  STEPTAPE_TRY(file_->Append(buffer_));
  destination_.bytes_written += buffer_.size();
  written_ += buffer_.size();
  buffer_.clear();
  return {};
}

Status FrameFile::Close() {
  STEPTAPE_TRY(Flush());
  return file_ == nullptr ? Status() : file_->Close();
}

}  // namespace steptape
