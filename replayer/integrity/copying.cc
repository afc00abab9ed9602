#include "replayer/integrity/copying.h"

#include <algorithm>

#include "core/errors.h"

namespace steptape {
namespace {

class Synced final : public WritableFile {
 public:
  explicit Synced(std::unique_ptr<WritableFile> file) : file_(std::move(file)) {}
  Result<size_t> Write(ByteSpan bytes) override { return file_->Write(bytes); }
  Status Sync() override { return file_->Sync(); }
  Status Close() override {
    STEPTAPE_TRY(Sync());
    return file_->Close();
  }

 private:
  std::unique_ptr<WritableFile> file_;
};

}  // namespace

Status CopyDirectory::Prepare() {
  STEPTAPE_TRY(file_system_.CreateDirectories(directory_));
  STEPTAPE_ASSIGN(const std::vector<DirectoryEntry> entries, file_system_.List(directory_));
  if (entries.empty()) return {};
  return MakeError(ErrorCode::kAlreadyExists, "'{}' is not empty. Name a new directory for the copy", directory_);
}

Result<std::unique_ptr<WritableFile>> CopyDirectory::Create(const std::string& name) {
  STEPTAPE_ASSIGN(std::unique_ptr<WritableFile> file, file_system_.Create(directory_ + "/" + name));
  names_.push_back(name);
  return {std::make_unique<Synced>(std::move(file))};
}

Status CopyDirectory::Write(const std::string& name, ByteSpan contents) {
  STEPTAPE_ASSIGN(const std::unique_ptr<WritableFile> file, Create(name));
  STEPTAPE_TRY(file->Append(contents));
  return file->Close();
}

void CopyDirectory::Discard() {
  for (const std::string& name : names_) std::ignore = file_system_.Remove(directory_ + "/" + name);
}

Result<std::vector<BlockRef>> CopyValues(const Tensor& tensor, int64_t to_step, ValueWriter& writer) {
  std::vector<BlockRef> blocks;
  for (uint64_t i = 0; i < tensor.block_count(); ++i) {
    STEPTAPE_ASSIGN(const Bytes bytes, tensor.ReadBlock(i));
    ValueBlock block = {tensor.row().dtype, static_cast<uint32_t>(bytes.size()),
                        std::make_unique_for_overwrite<uint8_t[]>(bytes.size()), SeriesOf(tensor.node(), i)};
    std::ranges::copy(bytes, block.bytes.get());
    STEPTAPE_ASSIGN(blocks.emplace_back(), writer.Write(to_step, std::move(block)));
  }
  return blocks;
}

}  // namespace steptape
