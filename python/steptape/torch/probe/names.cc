#include "names.h"

#include <algorithm>

namespace steptape::probe {

Name& Names::Get(std::string_view text, std::string_view scope) {
  if (const auto found = by_text_.find(text); found != by_text_.end()) return *found->second;
  Name& name = names_.emplace_back(Name{std::string(text), std::string(scope)});
  by_text_.emplace(name.text, &name);
  return name;
}

Name& Names::NextOp(Name& scope, std::string_view label, OpCounts& counts) {
  const size_t family = FamilyOf(scope, label);
  if (counts.size() <= family) counts.resize(family + 1);
  return MemberOf(scope, family, counts[family]++);
}

Name& Names::Numbered(Name& scope, std::string_view label, size_t number) {
  return MemberOf(scope, FamilyOf(scope, label), number);
}

Name& Names::BackwardOf(Name& op) {
  if (op.backward == nullptr) op.backward = &Get(op.text + "/backward", op.scope);
  return *op.backward;
}

Name& Names::GradientOf(Name& parameter) {
  if (parameter.backward == nullptr) parameter.backward = &Get(parameter.text + ".grad", parameter.scope);
  return *parameter.backward;
}

const char* Names::WithSlot(Name& op, uint32_t slot) {
  while (op.with_slots.size() < slot) {
    op.with_slots.push_back(std::make_unique<std::string>(op.text + ':' + std::to_string(op.with_slots.size() + 1)));
  }
  return (slot == 0 ? op.text : *op.with_slots[slot - 1]).c_str();
}

size_t Names::FamilyOf(Name& scope, std::string_view label) {
  const size_t index = std::ranges::find(scope.families, label, &Name::Family::label) - scope.families.begin();
  if (index == scope.families.size()) scope.families.push_back({std::string(label), {}});
  return index;
}

Name& Names::MemberOf(Name& scope, size_t family, size_t number) {
  auto& [label, members] = scope.families[family];
  if (members.size() <= number) members.resize(number + 1);
  if (members[number] == nullptr) {
    const std::string prefix = scope.text.empty() ? "" : scope.text + '/';
    members[number] = &Get(prefix + label + '-' + std::to_string(number), scope.scope);
  }
  return *members[number];
}

}  // namespace steptape::probe
