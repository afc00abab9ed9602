#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/hash.h"
#include "steptape/kinds.h"

namespace steptape {

// Whether `name` is `scope`, or lies in it. Both . and / part the levels of a name.
bool IsUnder(std::string_view name, std::string_view scope);

// Sorts tensors into the rows of a picture. It goes by their names, which are all that a roll-up has.
class Layers {
 public:
  struct Named {
    std::string name;
    Kind kind;
    std::string owner = {};  // Roll-ups lack it, so only the sample has it.
  };
  struct Layer {
    std::string label;
    std::string scope;  // In which there is more to see, or "".
  };

  // Takes the first level at which no row has a large share of the tensors, and goes deeper while the rows stay few. If
  // there are more than `most`, neighbours share a row. `sample` is in execution order, and lies under `scope`.
  Layers(std::span<const Named> sample, std::string_view scope, size_t most);

  // What the sample lacked gets a row of its own while there is room, and then shares the last.
  size_t RowOf(const Named& tensor);
  const std::vector<Layer>& rows() const { return rows_; }

 private:
  using Counts = std::vector<std::pair<std::string, size_t>>;
  std::string KeyOf(const Named& tensor) const;
  // Each key with its number of tensors, in the order of their first.
  Counts CountKeys(std::span<const Named> sample) const;
  size_t Add(const std::string& key);

  static constexpr size_t kDeepest = 32;

  size_t most_;
  bool by_tensor_ = false;
  size_t depth_ = kDeepest;
  StringMap<std::string> owners_;
  StringMap<size_t> row_of_key_;
  std::vector<Layer> rows_;
};

}  // namespace steptape
