#include "python/bindings/source_lines.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "python/bindings/bindings.h"
#include "python/bindings/python_frames.h"

namespace steptape::python {
namespace {

constexpr size_t kMostPlaces = 1 << 18;  // A run that generates code without end gets no lines beyond these.

// One instruction of some code. It never changes, and holds a reference to the code, so that no other gets its address.
struct CodePlace {
  const PyCodeObject* code;
  int offset;
  bool in_library;
  std::string line;
};

struct Known {
  std::array<std::atomic<const CodePlace*>, 1024> recent = {};  // By hash. It spares nearly every lookup the lock.
  std::vector<std::string> library_prefixes;
  std::mutex mutex;  // Never held while waiting for the GIL.
  std::map<std::pair<const PyCodeObject*, int>, CodePlace> places;
};

Known& TheKnown() {
  static auto* known = new Known;  // Threads may outlive static destructors.
  return *known;
}

CodePlace Describe(PyCodeObject* code, int offset) {
  const nb::gil_scoped_acquire gil;
  const nb::error_scope pending_error;
  const auto file = nb::steal<nb::bytes>(PyUnicode_AsEncodedString(code->co_filename, "utf-8", "backslashreplace"));
  if (!file.is_valid()) throw std::bad_alloc();
  CodePlace place = {code, offset, false,
                     std::string(file.c_str()) + ':' + std::to_string(PyCode_Addr2Line(code, offset))};
  place.in_library = std::ranges::any_of(TheKnown().library_prefixes,
                                         [&](const std::string& prefix) { return place.line.starts_with(prefix); });
  Py_INCREF(code);
  return place;
}

// Null once too many are known.
const CodePlace* PlaceOf(PyCodeObject* code, int offset) {
  Known& known = TheKnown();
  auto& recent = known.recent[(reinterpret_cast<uintptr_t>(code) / 16 * 31 + offset / 2) % known.recent.size()];
  const CodePlace* place = recent.load(std::memory_order_acquire);
  if (place != nullptr && place->code == code && place->offset == offset) return place;

  std::unique_lock lock(known.mutex);
  auto found = known.places.find({code, offset});
  if (found == known.places.end()) {
    if (known.places.size() >= kMostPlaces) return nullptr;
    lock.unlock();
    CodePlace described = Describe(code, offset);
    lock.lock();
    found = known.places.try_emplace({code, offset}, std::move(described)).first;
  }
  recent.store(&found->second, std::memory_order_release);
  return &found->second;
}

int Visit(void* context, PyCodeObject* code, int offset) noexcept try {
  const CodePlace* place = PlaceOf(code, offset);
  if (place == nullptr) return 0;
  if (!place->in_library) *static_cast<const char**>(context) = place->line.c_str();
  return place->in_library ? 1 : 0;
} catch (const std::bad_alloc&) {
  return 0;
}

}  // namespace

void SetLibraryPrefixes(std::vector<std::string> prefixes) { TheKnown().library_prefixes = std::move(prefixes); }

const char* NearestSourceLine() noexcept {
  const char* line = "";
  steptape_visit_frames(Visit, &line);
  return line;
}

}  // namespace steptape::python
