#pragma once

#include <nanobind/ndarray.h>

#include "python/bindings/bindings.h"
#include "replayer/analysis/ending.h"
#include "replayer/ranks/pool.h"

// What the bindings of the read side share.
namespace steptape::python {

// Which trace to open, and how.
struct Source {
  std::string path;
  TraceOptions options;
  WorkerOptions worker;

  std::optional<Cluster> ClusterAt(const std::optional<std::string>& address) const {
    return address ? std::optional(Cluster{*address, worker}) : std::nullopt;
  }
};

// Paths come as bytes, because they need not be UTF-8.
inline std::string TextOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Python's dict(...). It takes fields as "name"_a = value.
template <typename... Keywords>
nb::dict Named(Keywords&&... fields) {
  return nb::borrow<nb::dict>(nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(std::forward<Keywords>(fields)...));
}

nb::tuple Fields(const Place& place);
nb::tuple Fields(const JobEnding& ending);
// An array that owns the bytes.
nb::ndarray<nb::numpy, uint8_t> ToArray(Result<Bytes> read);

// For long work's progress, so that Ctrl-C ends it.
inline void RaisePendingSignal(uint64_t, uint64_t) {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace steptape::python
