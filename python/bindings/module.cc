#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "core/text.h"
#include "python/bindings/bindings.h"
#include "steptape/recorder.h"

namespace steptape::python {
namespace {

void SetError(nb::handle type, std::string_view message) { PyErr_SetString(type.ptr(), ValidUtf8(message).c_str()); }

void Translate(const std::exception_ptr& exception, void*) {
  const auto errors = [] { return nb::module_::import_("steptape.errors"); };
  try {
    std::rethrow_exception(exception);
  } catch (const Failure& failure) {
    SetError(errors().attr("BY_CODE")[static_cast<int>(failure.error.code)], failure.error.message);
  } catch (const RecordingError& error) {
    SetError(errors().attr("RecordingError"), error.what());
  }
}

}  // namespace
}  // namespace steptape::python

NB_MODULE(_native, module) {
  using namespace steptape;
  nanobind::set_leak_warnings(false);  // A job may well exit with a recorder that is still referenced.
  nanobind::register_exception_translator(python::Translate);
  module.attr("VERSION") = STEPTAPE_VERSION;
  module.def("parse_byte_size", [](std::string_view text) { return python::ValueOf(ParseByteSize(text)); });
  module.def("dtype_code",
             [](std::string_view name) { return static_cast<int>(DTypeNamed(name).value_or(DType::kUnknown)); });
  python::BindRecorder(module);
  python::BindProbe(module);
  python::BindReader(module);
  python::BindRanks(module);
  python::BindAnalysis(module);
  python::BindLayerProfile(module);
  python::BindTimeline(module);
  python::BindEvents(module);
  python::BindRerun(module);
}
