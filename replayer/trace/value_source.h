#pragma once

#include <memory>

#include "core/bytes.h"
#include "steptape/result.h"

namespace steptape {

class Tensor;

// Gives values that a trace did not keep.
class ValueSource {
 public:
  using Answer = Result<std::shared_ptr<const Bytes>>;
  virtual ~ValueSource() = default;
  // The tensor's bytes in row-major order, which have its fingerprint. Fails with kNotRecorded, and says why.
  virtual Answer Fetch(const Tensor& tensor) = 0;
};

}  // namespace steptape
