#include "graph_run.h"

namespace steptape::probe {

const GraphModule* GraphRun::ModuleAt(int32_t index) const {
  const bool is_named = index >= 0 && std::cmp_less(index, call.modules.size) && *call.modules.data[index].name != 0;
  return is_named ? &call.modules.data[index] : nullptr;
}

bool GraphRun::NameOp(std::string_view label, StepMemory& memory, Entry& named) {
  Names& names = memory.names;
  const GraphOp& place = Place();
  if (call.is_backward) named.forward = {};
  const auto ops = call.is_backward ? memory.compiled_ops.find(call.node) : memory.compiled_ops.end();
  if (ops != memory.compiled_ops.end() && place.forward >= 0 && std::cmp_less(place.forward, ops->second.size())) {
    const Producer& forward = ops->second[place.forward];
    if (forward.name != nullptr && !forward.IsGone(names)) named.forward = forward;
  }
  const GraphModule* module = ModuleAt(place.module);
  if (call.is_backward && named.forward.name != nullptr &&
      (module == nullptr || named.forward.name->scope == module->scope)) {
    named.name = &names.NextOp(names.BackwardOf(*named.forward.name), label, of_forward_op[place.forward]);
    return true;
  }
  if (module == nullptr) return false;
  Name& scope = names.Get(module->name, module->scope);
  named.name = &names.NextOp(call.is_backward ? names.BackwardOf(scope) : scope, label, of_module[place.module]);
  return true;
}

void GraphRun::Note(const Producer& recorded, std::span<const Output> outputs, StepMemory& memory) {
  const auto index = static_cast<int32_t>(op - call.ops.data);
  op_has_entry = true;
  if (call.node >= 0 && !call.is_backward) {
    std::vector<Producer>& ops = memory.compiled_ops[call.node];
    ops.resize(call.ops.size);
    if (!outputs.empty()) ops[&Place() - call.ops.data] = recorded;
    if (ops[index].name == nullptr) ops[index] = recorded;
  }
  if (pending && !outputs.empty()) pending->ops[index] = {recorded, outputs.size()};
}

uint32_t GraphRun::NoGradEffect(const Entry& of_op) const {
  const bool is_off = !call.has_gradients || (op != nullptr && (op->effects & STEPTAPE_EFFECT_NO_GRAD) != 0);
  return is_off && of_op.phase == STEPTAPE_FORWARD && *of_op.graph == 0 ? STEPTAPE_EFFECT_NO_GRAD : 0;
}

}  // namespace steptape::probe
