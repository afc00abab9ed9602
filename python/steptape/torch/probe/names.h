#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <c10/core/Device.h>
#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace steptape::probe {

struct Name;

// All that the recorder stores once about an entry, with the texts as pointers that are never freed.
struct NodeKey {
  struct Edge {
    const Name* name = nullptr;
    uint32_t slot = 0;
    int32_t call = -1;
    bool operator==(const Edge&) const = default;
  };
  const char* source = "";
  const char* graph = "";
  int32_t kind = 0;
  int32_t phase = 0;
  uint32_t effects = 0;
  std::array<int32_t, 5> facts = {};  // The other numbers of its steptape_meaning.
  size_t outputs = 0;
  std::optional<c10::Device> device;
  Edge forward;
  c10::SmallVector<Edge, 4> inputs;
  bool operator==(const NodeKey&) const = default;
};

// The name of an op, of a tensor, or of a scope that holds ops.
struct Name {
  // The ops of one type within a scope, by number.
  struct Family {
    std::string label;
    std::vector<Name*> members;
  };
  // One form that its entry has had.
  struct Node {
    NodeKey key;
    std::string type;
    uint64_t id = 0;  // The recorder's, once it has been registered.
  };

  std::string text;
  std::string scope;  // The path of its module.
  std::vector<Node> nodes = {};
  std::vector<Family> families = {};
  std::vector<std::unique_ptr<std::string>> with_slots = {};  // "text:1", "text:2" and so on.
  Name* backward = nullptr;                                   // An op's backward scope, or a parameter's gradient.
  uint64_t step = 0;                                          // The one that `calls` counts in.
  int32_t calls = 0;
  uint64_t arguments_digest = 0;  // Of the op's last arguments, so that their text is made only when they change.
  std::string arguments = {};
  size_t watched = 0;  // For a parameter, its place in the step's ParameterWatch, if that agrees.
  std::pair<const void*, uint32_t> shown_as =
      {};  // For a gradient, its address and version when it was last recorded, unless a graph did that.
  uint64_t added_to_after = 0;  // For a gradient: StepMemory's count of updates when a backward pass last added to it,
  bool is_carried = false;      // and whether it has not been cleared since an update.
  std::optional<uint64_t> held_fingerprint = {};  // As a rerunnable step last saw it; 0 on a device.
};

// How many ops of each family one run of a scope has had.
using OpCounts = c10::SmallVector<int32_t, 8>;

// Names outlast a step, so that a step like the last builds no text and allocates nothing.
class Names {
 public:
  void BeginStep() { ++step_; }
  size_t size() const { return names_.size(); }

  Name& Get(std::string_view text, std::string_view scope);
  Name& outside_modules() { return outside_modules_; }
  // "SCOPE/label-N", where N is the next number in `counts`, or the one given.
  Name& NextOp(Name& scope, std::string_view label, OpCounts& counts);
  Name& Numbered(Name& scope, std::string_view label, size_t number);
  // The scope of a forward op's backward ops.
  Name& BackwardOf(Name& op);
  Name& GradientOf(Name& parameter);
  // How an edge names an output.
  static const char* WithSlot(Name& op, uint32_t slot);

  // How many times it has been recorded in this step.
  int32_t& CallsOf(Name& name) const {
    if (name.step != step_) name.calls = 0;
    name.step = step_;
    return name.calls;
  }

 private:
  static size_t FamilyOf(Name& scope, std::string_view label);
  Name& MemberOf(Name& scope, size_t family, size_t number);

  std::deque<Name> names_;
  ska::flat_hash_map<std::string_view, Name*> by_text_;
  Name outside_modules_;
  uint64_t step_ = 0;
};

}  // namespace steptape::probe
