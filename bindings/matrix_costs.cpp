/// The work and the working memory of the matrix rules.
#include "schuss/detail/matrix_costs.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "groups.h"
#include "module.h"

namespace schuss::python {

void bind_matrix_costs(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "matrix_work",
      [](nb::handle group, const std::string& rule, const Extents& shape, const std::string& name) {
        return detail::matrix_work(read_group(group, rule), Shape(shape), name);
      },
      "group"_a, "rule"_a, "shape"_a, "name"_a = "a parameter");
  using Fields = std::tuple<std::size_t, Extents, Extents, int>;
  module.def("matrix_working_bytes",
             [](const nb::list& groups, const std::vector<Fields>& fields, int ranks, bool on_gpu) {
               std::vector<Options> options;
               for (const nb::handle group : groups) options.push_back(read_group(group, ""));
               std::vector<detail::PlacedMatrix> matrices;
               matrices.reserve(fields.size());
               for (const auto& [group, whole, local, owner] : fields)
                 matrices.push_back({group, Shape(whole), Shape(local), owner});
               const Device device = {on_gpu ? Device::cuda : Device::cpu};
               return detail::matrix_working_bytes(options, matrices, ranks, device, torch_algebra());
             });
}

}  // namespace schuss::python
