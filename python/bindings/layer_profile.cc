// The profile of two runs, from values that the caller has.
#include <nanobind/stl/optional.h>

#include <array>

#include "core/errors.h"
#include "python/bindings/reader.h"
#include "replayer/analysis/judging/profile.h"

namespace steptape::python {
namespace {

class LayerProfile {
 public:
  using Rows = nb::ndarray<const double, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

  size_t Add(size_t side, const OwnedTensor& call, const Rows& values, const std::optional<Rows>& exact) {
    if (side >= sides_.size()) throw Failure{Invalid("side is {}, and must be 0 or 1", side)};
    if (values.size() == 0) throw Failure{Invalid("the values of {} are empty", call.tensor.name())};
    if (exact && (exact->shape(0) != values.shape(0) || exact->shape(1) != values.shape(1)))
      throw Failure{Invalid("the exact values of {} have another shape than its own", call.tensor.name())};
    const size_t index = sides_.at(side).IndexOf(call, values.shape(1));
    Layer& layer = sides_.at(side)[index];
    // A layer is exact only if all its calls are.
    if (exact && layer.values.rows() == 0) layer.exact.emplace(values.shape(1));
    if (!exact) layer.exact.reset();
    const Tensor& tensor = call.tensor;
    layer.values.Add(tensor.shape(), tensor.row().dtype, {values.data(), values.size()});
    // Exact values may exceed a narrow dtype without being masks.
    if (exact && layer.exact) layer.exact->Add(tensor.shape(), DType::kFloat32, {exact->data(), exact->size()});
    return index;
  }

  nb::list Judged() const {
    const std::vector<Layer>&a = sides_[0].layers(), &b = sides_[1].layers();
    const Profile profile = JudgeLayers(a, b, MeasureLayers(a, b));
    nb::list rows;
    for (const ProfileRow& row : profile.rows)
      rows.append(nb::make_tuple(row.pair.a, row.pair.b, row.error, row.float64_error, row.jump));
    return rows;
  }

 private:
  std::array<LayerList, 2> sides_;
};

}  // namespace

void BindLayerProfile(nb::module_& module) {
  nb::class_<LayerProfile>(module, "LayerProfile")
      .def(nb::init<>())
      .def("add", &LayerProfile::Add, nb::arg("side"), nb::arg("tensor"), nb::arg("values"), nb::arg("exact").none())
      .def("rows", &LayerProfile::Judged);
}

}  // namespace steptape::python
