#include "python/bindings/source_lines.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "core/text.h"
#include "python/bindings/bindings.h"
#include "python/bindings/python_frames.h"
#include "replayer/trace/source_phrase.h"

namespace steptape::python {
namespace {

constexpr size_t kMostPlaces = 1 << 18;  // A run that generates code without end gets no lines beyond these.
constexpr size_t kLongestText = 200;

struct CodePlace;

// A line, and the user's own line that led to it, if there is one.
struct Route {
  const CodePlace* user;
  std::string line;  // A copy for each route, so that its address names the route.
  steptape_lines lines;
};

// One instruction of some code. It never changes, and holds a reference to the code, so that no other gets its address.
struct CodePlace {
  const PyCodeObject* code;
  int offset;
  bool in_framework;
  bool is_users;
  std::string line;
  std::string text;
  std::unique_ptr<std::atomic<const Route*>> last_route = std::make_unique<std::atomic<const Route*>>();
};

struct Known {
  std::array<std::atomic<const CodePlace*>, 1024> recent = {};  // By hash. It spares nearly every lookup the lock.
  std::vector<std::string> framework_prefixes, installed_prefixes;
  nb::handle get_line;
  std::mutex mutex;  // Never held while waiting for the GIL.
  std::map<std::pair<const PyCodeObject*, int>, CodePlace> places;
  std::map<std::pair<const CodePlace*, const CodePlace*>, Route> routes;
  std::map<std::array<std::string, 5>, Route> given_routes;
  std::map<const char*, const Route*> routes_by_line;
};

Known& TheKnown() {
  static auto* known = new Known;  // Threads may outlive static destructors.
  return *known;
}

bool StartsWithAny(std::string_view path, const std::vector<std::string>& prefixes) {
  return std::ranges::any_of(prefixes, [&](const std::string& prefix) { return path.starts_with(prefix); });
}

// Takes the current exception, and has the main thread raise it once it runs Python again.
void RaiseLater() {
  const auto raise = [](void* held) {
    std::unique_ptr<nb::python_error>(static_cast<nb::python_error*>(held))->restore();
    return -1;
  };
  auto* error = new nb::python_error;
  if (Py_AddPendingCall(raise, error) != 0) delete error;
}

// This may be inside an op, where the garbage collector must run no code.
std::string TextOfLine(PyCodeObject* code, int number) {
  const int collected = PyGC_Disable();
  const nb::object line = nb::steal(PyObject_CallFunction(TheKnown().get_line.ptr(), "Oi", code->co_filename, number));
  if (collected != 0) PyGC_Enable();
  if (!line.is_valid()) RaiseLater();
  const char* text = line.is_valid() ? PyUnicode_AsUTF8(line.ptr()) : nullptr;
  PyErr_Clear();
  const std::string_view whole = Trim(text != nullptr ? text : "");
  return whole.size() > kLongestText ? ValidUtf8(whole.substr(0, kLongestText)) + "..." : std::string(whole);
}

CodePlace Describe(PyCodeObject* code, int offset) {
  const nb::gil_scoped_acquire gil;
  const nb::error_scope pending_error;
  const auto file = nb::steal<nb::bytes>(PyUnicode_AsEncodedString(code->co_filename, "utf-8", "backslashreplace"));
  if (!file.is_valid()) throw std::bad_alloc();
  const int number = PyCode_Addr2Line(code, offset);
  const bool in_framework = StartsWithAny(file.c_str(), TheKnown().framework_prefixes);
  Py_INCREF(code);
  return {code,
          offset,
          in_framework,
          IsUsersFile(file.c_str()),
          std::string(file.c_str()) + ':' + std::to_string(number),
          in_framework ? "" : TextOfLine(code, number)};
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

struct Search {
  const CodePlace* nearest = nullptr;
  const CodePlace* user = nullptr;
};

int Visit(void* context, PyCodeObject* code, int offset) noexcept try {
  Search& search = *static_cast<Search*>(context);
  const CodePlace* place = PlaceOf(code, offset);
  if (place == nullptr) return 0;
  if (search.nearest == nullptr && !place->in_framework) search.nearest = place;
  if (place->is_users) search.user = place;
  return place->is_users ? 0 : 1;
} catch (const std::bad_alloc&) {
  return 0;
}

const Route& RouteOf(const CodePlace& nearest, const CodePlace* user) {
  if (const Route* last = nearest.last_route->load(std::memory_order_acquire); last != nullptr && last->user == user)
    return *last;
  Known& known = TheKnown();
  const std::lock_guard lock(known.mutex);
  if (known.routes.size() >= kMostPlaces && !known.routes.contains({&nearest, user})) user = nullptr;
  const auto [route, added] = known.routes.try_emplace({&nearest, user});
  if (added) {
    route->second = {user,
                     nearest.line,
                     {nearest.text.c_str(), user != nullptr ? user->line.c_str() : nullptr,
                      user != nullptr ? user->text.c_str() : nullptr, nullptr, nullptr}};
    known.routes_by_line.emplace(route->second.line.c_str(), &route->second);
  }
  nearest.last_route->store(&route->second, std::memory_order_release);
  return route->second;
}

}  // namespace

void SetLibraryPrefixes(std::vector<std::string> framework, std::vector<std::string> installed,
                        nb::callable text_of_line) {
  TheKnown().framework_prefixes = std::move(framework);
  TheKnown().installed_prefixes = std::move(installed);
  TheKnown().get_line = text_of_line.release();
}

bool IsUsersFile(std::string_view path) {
  return !StartsWithAny(path, TheKnown().framework_prefixes) && !StartsWithAny(path, TheKnown().installed_prefixes) &&
         ShortSource(path).size() == path.size();
}

const char* NearestSourceLine() noexcept try {
  Search search;
  steptape_visit_frames(Visit, &search);
  return search.nearest == nullptr ? "" : RouteOf(*search.nearest, search.user).line.c_str();
} catch (const std::bad_alloc&) {
  return "";
}

const char* LastingSourceLine(std::string source, std::string text, std::string user_source, std::string user_text,
                              std::string fused) {
  Known& known = TheKnown();
  const std::lock_guard lock(known.mutex);
  const auto [entry, added] = known.given_routes.try_emplace(
      {std::move(source), std::move(text), std::move(user_source), std::move(user_text), std::move(fused)});
  auto& [texts, route] = *entry;
  if (added) {
    route = {nullptr, texts[0], {texts[1].c_str(), texts[2].c_str(), texts[3].c_str(), texts[4].c_str(), nullptr}};
    known.routes_by_line.emplace(route.line.c_str(), &route);
  }
  return route.line.c_str();
}

const steptape_lines* LinesOf(const char* source) noexcept {
  Known& known = TheKnown();
  const std::lock_guard lock(known.mutex);
  const auto found = known.routes_by_line.find(source);
  return found != known.routes_by_line.end() ? &found->second->lines : nullptr;
}

}  // namespace steptape::python
