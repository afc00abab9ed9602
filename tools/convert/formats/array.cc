#include "tools/convert/formats/array.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "core/errors.h"
#include "core/posix/descriptor.h"
#include "core/strided.h"
#include "core/text.h"

namespace steptape::convert {

Blob Blob::Own(Bytes owned) {
  const auto shared = std::make_shared<const Bytes>(std::move(owned));
  return {*shared, shared};
}

Result<Blob> Blob::Read(const std::string& path) {
  constexpr size_t kMappedFrom = 1 << 20;
  const auto failure = [] { return MakeError(ErrorCode::kIo, "it cannot be read: {}", std::strerror(errno)); };
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);
  struct stat status = {};
  if (!file.is_open() || fstat(file.get(), &status) != 0) return failure();
  if (!S_ISREG(status.st_mode)) return Invalid("it is not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size >= kMappedFrom) {
    void* mapping = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
    if (mapping == MAP_FAILED) return failure();
    madvise(mapping, size, MADV_SEQUENTIAL);
    return Blob{{static_cast<const uint8_t*>(mapping), size},
                std::shared_ptr<void>(mapping, [size](void* mapped) { munmap(mapped, size); })};
  }
  Bytes contents(size);
  for (size_t done = 0; done < contents.size();) {
    const ssize_t count = read(file.get(), contents.data() + done, contents.size() - done);
    if (count < 0 && errno != EINTR) return failure();
    if (count == 0) contents.resize(done);
    done += std::max<ssize_t>(count, 0);
  }
  return Own(std::move(contents));
}

Result<Array> Array::Make(DType dtype, std::vector<int64_t> shape, Blob data) {
  if (shape.size() > kMaxDimensions)
    return Invalid("it has {} dimensions, and the limit is {}", shape.size(), kMaxDimensions);
  const std::optional<uint64_t> count = ElementCount(shape);
  if (!count) return Invalid("its shape {} is negative, or beyond the limit of 2^48 elements", FormatShape(shape));
  const uint64_t size = *count * ElementSize(dtype);
  if (data.bytes.size() < size) {
    return Invalid("it is cut short: {} {} takes {} bytes, and there are {}", Name(dtype), FormatShape(shape), size,
                   data.bytes.size());
  }
  data.bytes = data.bytes.first(size);
  return Array{.dtype = dtype, .shape = std::move(shape), .data = std::move(data)};
}

DType DTypeSpelled(std::string_view name) {
  constexpr std::pair<std::string_view, DType> kAliases[] = {{"float", DType::kFloat32},
                                                             {"double", DType::kFloat64},
                                                             {"half", DType::kFloat16},
                                                             {"bf16", DType::kBFloat16},
                                                             {"bool_", DType::kBool},
                                                             {"float8e4m3fn", DType::kFloat8E4M3Fn},
                                                             {"float8e5m2", DType::kFloat8E5M2},
                                                             {"float8_e8m0", DType::kFloat8E8M0Fnu}};
  std::string lower = Lowercase(Trim(name));
  for (const std::string_view prefix : {"knumbertype", "dt_"}) {
    if (lower.starts_with(prefix)) lower.erase(0, prefix.size());
  }
  for (const auto& [alias, dtype] : kAliases) {
    if (lower == alias) return dtype;
  }
  return DTypeNamed(lower).value_or(DType::kUnknown);
}

}  // namespace steptape::convert
