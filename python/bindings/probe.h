// What the files that bind the probe share.
#pragma once

#include <nanobind/nanobind.h>

#include "python/steptape/torch/probe/probe.h"

namespace steptape::python {

// Null until it has been loaded.
const probe::Probe* LoadedProbe();
// Null for what is no tensor.
probe::TensorHandle HandleIfTensor(nanobind::handle value);

void BindCompiledGraphs(nanobind::module_& module);

}  // namespace steptape::python
