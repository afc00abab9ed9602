#pragma once

#include <map>

#include "replayer/trace/trace.h"

namespace steptape {

// What each tensor was like in the calm steps before a spike.
class Baseline {
 public:
  // How a tensor compares with its own history.
  struct Move {
    double now;
    double usual;
    bool is_unusual;

    double factor() const { return now / usual; }
    // The factor, or its inverse if that is larger.
    double size() const { return std::max(now / usual, usual / now); }
  };

  // Steps come in order.
  void Add(const Step& step);
  bool empty() const { return steps_ < kFewestSteps; }

  // Of its root mean square. Nothing if it has too short a history, or is no float tensor.
  std::optional<Move> OfSize(const Tensor& tensor) const;
  // Of how far a step's update moved a parameter.
  std::optional<Move> OfUpdate(const Tensor& parameter) const;

 private:
  static constexpr size_t kFewestSteps = 3;
  using Key = std::tuple<std::string, uint32_t, uint32_t>;
  using Logarithms = std::map<Key, std::vector<double>>;

  static std::optional<Move> Compare(const Logarithms& history, const Tensor& tensor, double now, double least_factor);

  Logarithms sizes_, updates_;
  size_t steps_ = 0;
};

}  // namespace steptape
