#pragma once

#include <nanobind/nanobind.h>

#include "steptape/result.h"

// steptape._native: a thin, private layer under the Python package. _native.pyi declares it.
namespace steptape::python {

namespace nb = nanobind;

void BindRecorder(nb::module_& module);
void BindProbe(nb::module_& module);
void BindReader(nb::module_& module);
void BindRanks(nb::module_& module);
void BindAnalysis(nb::module_& module);
void BindLayerProfile(nb::module_& module);
void BindTimeline(nb::module_& module);
void BindEvents(nb::module_& module);
void BindRerun(nb::module_& module);

// Thrown to raise the exception that steptape.errors has for the error's code.
struct Failure {
  Error error;
};

template <typename T>
T ValueOf(Result<T> result) {
  if (!result.ok()) throw Failure{result.error()};
  return *std::move(result);
}

}  // namespace steptape::python
