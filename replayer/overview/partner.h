#pragma once

#include "replayer/trace/slice.h"

namespace steptape {

// How a tensor's elements are laid over those of another. Dimensions of size 1 do not count.
enum class Fit {
  kSame,
  kTransposed,  // The last two dimensions change places.
  kReshaped,    // Row-major order pairs the elements.
};
std::string_view Name(Fit fit);

// A slice of a tensor. The tensor must outlive it.
struct Part {
  const Tensor& tensor;
  std::string_view slice;
};

// Gives, for each element of one tensor, the element of another that belongs beside it.
class Partner {
 public:
  // If `own` has no slice and the whole tensors have as many elements, the slice of `lead` cuts both. Otherwise the two
  // parts must have as many. Without `transposed`, the shapes decide on that. Errors call the tensors A and B.
  static Result<Partner> Of(const Part& lead, const Part& own, std::optional<bool> transposed = {});

  Fit fit() const { return fit_; }
  // The element of `lead` has this offset in its tensor, and this position in its slice.
  Result<ElementReader::Element> Read(uint64_t offset, uint64_t position);

 private:
  struct Axis {
    uint64_t count, stride;
  };
  struct Walk {
    uint64_t start = 0;
    std::vector<Axis> axes;  // Without those of size 1.

    static Result<Walk> Over(const Part& part);
    std::vector<int64_t> shape() const;
    uint64_t count() const;
  };
  Partner(const Tensor& tensor, Walk walk, Fit fit, bool shares_slice);

  Walk walk_;
  Fit fit_;
  bool shares_slice_;
  uint64_t elements_per_block_;
  // A transposed walk comes back to each block once a row, so there each block has a reader that holds it.
  std::vector<ElementReader> readers_;
};

}  // namespace steptape
