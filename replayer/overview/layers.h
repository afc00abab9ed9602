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
  };
  struct Layer {
    std::string label;
    std::string scope;  // In which there is more to see, or "".
  };

  // Takes the deepest modules of which there are at most `most`. If that leaves very few, neighbours of the next level
  // share a row. `sample` is in execution order, and lies under `scope`.
  Layers(std::span<const Named> sample, std::string_view scope, size_t most);

  // What the sample lacked gets a row of its own while there is room, and then shares the last.
  size_t RowOf(const Named& tensor);
  const std::vector<Layer>& rows() const { return rows_; }

 private:
  std::string_view KeyOf(const Named& tensor) const;
  std::vector<std::string_view> KeysOf(std::span<const Named> sample) const;
  size_t Add(std::string_view key);

  size_t most_;
  bool by_tensor_ = false;
  size_t depth_ = 1;
  StringMap<size_t> row_of_key_;
  std::vector<Layer> rows_;
};

}  // namespace steptape
