#include "replayer/analysis/why/inside_kernel.h"

#include <fmt/format.h>

#include "core/errors.h"
#include "schema/fused_ops.h"

namespace steptape {
namespace {

Place PlaceInside(const Place& kernel, const InnerOp& op) {
  Place place = kernel;
  place.op_type = op.type;
  place.scope = op.scope;
  place.source = op.source;
  place.lines.fused = "";
  if (op.source != kernel.source) place.lines = {};
  for (const FusedOp& fused : FusedOps(kernel.lines.fused)) {
    if (fused.source == op.source) place.lines.text = fused.source_text;
  }
  return place;
}

}  // namespace

void LookInsideKernel(Trace& trace, Explanation& found) {
  const Link kernel = found.chain.back();
  if (kernel.place.lines.fused.empty() || found.outside != Explanation::Outside::kNo) return;
  trace.Focus(kernel.place.attempt);
  const Result<std::shared_ptr<const Step>> step = trace.Load(kernel.place.step);
  const Result<Tensor> buffer = step.ok() ? FindTensor(**step, kernel.place.tensor, kernel.place.call) : step.error();
  if (!buffer.ok()) return;
  ValueSource* source = (*step)->files->value_source();
  if (source == nullptr) {
    found.message += " To find the op inside this kernel, record with --rerunnable, and pass --recompute.";
    return;
  }
  const Result<InnerOp> op = source->FindInnerOp(*buffer);
  if (!op.ok()) {
    found.message += fmt::format(" The op inside this kernel cannot be found: {}.", op.error().message);
    return;
  }
  found.message = op->message;
  if (op->type.empty()) return;
  const Place place = PlaceInside(kernel.place, *op);
  found.chain.push_back({.place = place, .evidence = op->evidence});
  found.symptom = op->evidence.find("NaN") != std::string::npos ? "nan" : "inf";
  if (found.forward) {
    found.forward = PlaceInside(*found.forward, *op);
    found.forward->op_type = op->part_of;
    found.forward->lines = place.lines;
  }
}

}  // namespace steptape
