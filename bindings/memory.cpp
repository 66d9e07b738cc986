/// Working memory, for _memory.
#include "schuss/memory.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "groups.h"
#include "module.h"

namespace schuss::python {

void bind_memory(nb::module_& module) {
  using Extents = std::vector<std::int64_t>;
  using Fields = std::tuple<std::size_t, Extents, Extents, int>;
  module.def("matrix_working_bytes",
             [](const nb::list& groups, const std::vector<Fields>& fields, int ranks, bool on_gpu) {
               std::vector<Options> options;
               for (const nb::handle group : groups) options.push_back(read_group(group, ""));
               std::vector<PlacedMatrix> matrices;
               matrices.reserve(fields.size());
               for (const auto& [group, whole, local, owner] : fields)
                 matrices.push_back({group, Shape(whole), Shape(local), owner});
               const Device device = {on_gpu ? Device::cuda : Device::cpu};
               return matrix_working_bytes(options, matrices, ranks, device, torch_algebra());
             });
}

}  // namespace schuss::python
