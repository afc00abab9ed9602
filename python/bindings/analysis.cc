// why and diff.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/text.h"
#include "python/bindings/reader.h"
#include "replayer/analysis/diff/replicas.h"
#include "replayer/analysis/why/why.h"

namespace steptape::python {
namespace {

using namespace nb::literals;

nb::object FieldsOrNone(const std::optional<Place>& place) { return place ? nb::object(Fields(*place)) : nb::none(); }

nb::object FieldsOrNone(const std::optional<Closeness>& c) {
  if (!c) return nb::none();
  return nb::make_tuple(c->count, c->mismatches, c->max_abs_error, c->max_rel_error, c->cosine, c->rtol, c->atol);
}

nb::tuple RunWhy(const Source& source, std::optional<std::string> tensor, std::optional<int64_t> step,
                 std::optional<uint32_t> call) {
  const Explanation found =
      ValueOf(Why(source.path, {std::move(tensor), step, call, source.options, RaisePendingSignal}));
  nb::list chain;
  for (const Link& link : found.chain)
    chain.append(nb::make_tuple(Fields(link.place), Name(link.kind), link.evidence, link.inferred));
  nb::list layers, tokens;
  for (const auto& [name, moved_in, factor] : found.layers) layers.append(nb::make_tuple(name, moved_in, factor));
  for (const auto& [sample, position, label, loss] : found.tokens)
    tokens.append(nb::make_tuple(sample, position, label, loss));
  return nb::make_tuple(chain, found.symptom, FieldsOrNone(found.forward), Name(found.outside),
                        ValidUtf8(found.message), found.incomplete, Fields(found.ending), layers, found.samples,
                        tokens);
}

nb::tuple ReportFields(const DiffReport& report) {
  nb::object first = nb::none(), farthest = nb::none();
  nb::list ranking;
  if (const std::optional<Divergence>& found = report.first) {
    first = nb::make_tuple(FieldsOrNone(found->a), FieldsOrNone(found->b), Name(found->cause),
                           ValidUtf8(found->message), found->evidence, FieldsOrNone(found->closeness),
                           found->outliers.Expanded(), found->agreeing.Expanded(), found->by_majority);
    for (const auto& [place, closeness] : found->ranking.worst)
      ranking.append(nb::make_tuple(Fields(place), closeness.relative_error, FieldsOrNone(closeness)));
  }
  if (report.farthest) farthest = nb::make_tuple(Fields(report.farthest->first), FieldsOrNone(report.farthest->second));
  nb::list environment;
  for (const auto& [key, ours, theirs] : report.environment) environment.append(nb::make_tuple(key, ours, theirs));
  return nb::make_tuple(report.equal(), first, farthest, report.steps, report.tensors, report.undecided,
                        ValidUtf8(report.why_undecided), report.alike, environment, report.notes,
                        report.first ? report.first->ranking.count : 0, ranking);
}

using Patterns = std::vector<std::string>;

DiffOptions OptionsFor(const Source& a, std::string_view steps, const Patterns& include, const Patterns& exclude) {
  return {.a = a.options,
          .steps = ValueOf(StepSet::Parse(steps)),
          .include = ValueOf(ParseSelectors(include)),
          .exclude = ValueOf(ParseSelectors(exclude)),
          .progress = RaisePendingSignal};
}

nb::tuple RunDiff(const Source& a, const Source& b, std::string_view steps, const Patterns& include,
                  const Patterns& exclude, bool close, std::optional<double> rtol, std::optional<double> atol) {
  DiffOptions options = OptionsFor(a, steps, include, exclude);
  options.b = b.options;
  if (close || rtol || atol) options.tolerance = {rtol, atol};
  return ReportFields(ValueOf(Diff(a.path, b.path, options)));
}

nb::tuple RunDiffRanks(const Source& source, std::string_view steps, const Patterns& include, const Patterns& exclude,
                       const std::optional<std::string>& ray) {
  return ReportFields(
      ValueOf(DiffRanks(source.path, OptionsFor(source, steps, include, exclude), source.ClusterAt(ray))));
}

}  // namespace

void BindAnalysis(nb::module_& module) {
  module.def("why", RunWhy, "source"_a, "tensor"_a.none(), "step"_a.none(), "call"_a.none());
  module.def("diff", RunDiff, "a"_a, "b"_a, "steps"_a, "include"_a, "exclude"_a, "close"_a, "rtol"_a.none(),
             "atol"_a.none());
  module.def("diff_ranks", RunDiffRanks, "source"_a, "steps"_a, "include"_a, "exclude"_a, "ray"_a.none());
}

}  // namespace steptape::python
