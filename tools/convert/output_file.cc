#include "tools/convert/output_file.h"

namespace steptape::convert {

OutputFile::OutputFile(const std::filesystem::path& path) {
  status_ = LocalFileSystem().CreateDirectories(path.parent_path());
  if (!status_.ok()) return;
  Result<std::unique_ptr<WritableFile>> file = LocalFileSystem().Create(path);
  if (file.ok()) {
    file_ = *std::move(file);
  } else {
    status_ = file.error();
  }
}

void OutputFile::Write(ByteSpan bytes) {
  constexpr size_t kPiece = 1 << 20;
  waiting_.insert(waiting_.end(), bytes.begin(), bytes.end());
  if (waiting_.size() >= kPiece) Drain();
}

void OutputFile::Drain() {
  if (status_.ok()) status_ = file_->Append(waiting_);
  waiting_.clear();
}

Status OutputFile::Close() {
  Drain();
  return status_.ok() ? file_->Close() : status_;
}

}  // namespace steptape::convert
