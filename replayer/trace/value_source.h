#pragma once

#include <memory>
#include <string>

#include "core/bytes.h"
#include "steptape/result.h"

namespace steptape {

class Tensor;

// The op inside a fused kernel that made a NaN or Inf.
struct InnerOp {
  std::string type;  // Empty if executing the ops one by one makes none.
  std::string scope;
  std::string source;
  std::string part_of;  // The op as the script called it, such as "softmax".
  std::string evidence;
  std::string message;
};

// Gives values that a trace did not keep.
class ValueSource {
 public:
  using Answer = Result<std::shared_ptr<const Bytes>>;
  virtual ~ValueSource() = default;
  // The tensor's bytes in row-major order, which have its fingerprint. Fails with kNotRecorded, and says why.
  virtual Answer Fetch(const Tensor& tensor) = 0;
  // For a buffer of a fused kernel that is not finite.
  virtual Result<InnerOp> FindInnerOp(const Tensor& /*buffer*/) {
    return Error{ErrorCode::kNotRecorded, "nothing can execute it"};
  }
};

}  // namespace steptape
