#pragma once

#include <deque>

#include "core/hash.h"
#include "tools/convert/formats/graph.h"
#include "tools/convert/import/survey.h"

namespace steptape::convert {

// What a rank's graphs, execution orders and metadata add to its tensor files. Any of them may be absent.
class Catalog {
 public:
  static constexpr size_t kUnordered = ~size_t{0};

  // An op that is launched, a parameter, or a constant.
  struct Item;
  struct Edge {
    const Item* item;
    uint32_t slot = 0;
  };
  struct Item {
    std::string name;
    std::string graph;
    Kind kind = Kind::kOutput;
    std::string type = {};
    std::string source = {};
    // Past the nodes that only pass values on, such as Load, Depend and TupleGetItem.
    std::vector<Edge> inputs = {};
    std::vector<GraphFile::Type> outputs = {};
    size_t position = kUnordered;  // In its graph's execution order.
  };

  Catalog() = default;
  Catalog(const Path& rank_folder, ImportJob& job);
  Catalog(const Catalog&) = delete;

  // By the name in a file, which has lost its scope or its dots. That graph's comes first.
  const Item* Find(const std::string& graph, const std::string& name, bool is_op) const;
  std::span<const Item* const> OrderOf(const std::string& graph) const;
  const Tags& environment() const { return environment_; }
  bool trusts_means() const { return trusts_means_; }

  static std::string NameOfConstant(const std::string& graph, const std::string& name);

 private:
  void ReadMetadata(const Path& folder, ImportJob& job);
  void AddOrder(const std::string& graph, const std::vector<std::string>& names);
  void AddGraph(const std::string& graph, const GraphFile& file);
  Item& Add(Item item, const std::string& dumped_as);

  std::deque<Item> items_;
  StringMap<std::vector<Item*>> ops_, others_;  // By each form that their names take in files.
  std::map<std::string, std::vector<const Item*>> orders_;
  Tags environment_;
  bool trusts_means_ = false;
};

}  // namespace steptape::convert
