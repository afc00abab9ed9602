#pragma once

#include "python/bindings/bindings.h"
#include "replayer/rerun/worker.h"
#include "replayer/trace/trace.h"

// What the bindings of the read side share.
namespace steptape::python {

// Which trace to open, and how.
struct Source {
  std::string path;
  TraceOptions options;
  WorkerOptions worker;
};

nb::tuple Fields(const Place& place);

// For long work's progress, so that Ctrl-C ends it.
inline void RaisePendingSignal(uint64_t, uint64_t) {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace steptape::python
