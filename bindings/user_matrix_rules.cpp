/// The engine's calls of the functions that `@schuss.matrix_rule` has registered.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "adapter.h"
#include "groups.h"
#include "module.h"
#include "schuss/detail/user_matrix_rule.h"
#include "user_rules.h"
#include "values.h"

namespace schuss::python {
namespace {

nb::list to_tensors(const std::vector<Array>& arrays) {
  nb::list tensors;
  for (const Array& array : arrays) tensors.append(to_tensor(array));
  return tensors;
}

class PythonFunctions final : public detail::MatrixFunctions {
 public:
  void update(const detail::MatrixCall& call) override {
    const nb::gil_scoped_acquire gil;
    const auto recode = [&call](std::string_view name, nb::handle values, const nb::list& stored,
                                bool encodes) {
      const std::string what = "the state '" + std::string(name) + "'";
      const auto scales = stored.size() > 1 ? std::optional(view(stored[1], what)) : std::nullopt;
      call.recode(name, view(values, what), {view(stored[0], what), scales}, encodes);
    };
    dynamic_cast<Adapter&>(call.host).call_driver(
        "run_matrix_function", call.parameter,
        nb::make_tuple(call.rule, call.count, call.seed, to_python(call.options), to_tensors(call.grads),
                       to_tensors(call.weights), nb::cpp_function(recode)));
  }

  std::vector<Shape> state_shapes(std::string_view rule, const Shape& matrix, const Dict& options) override {
    const nb::gil_scoped_acquire gil;
    const nb::object find = nb::module_::import_("schuss._rules.user_matrix").attr("state_shapes");
    std::vector<Shape> shapes;
    for (const nb::handle shape : find(rule, matrix[0], matrix[1], to_python(options)))
      shapes.emplace_back(nb::cast<Extents>(shape));
    return shapes;
  }
};

}  // namespace

void bind_user_matrix_rules(nb::module_& module) {
  module.def("register_matrix_rule", [](nb::handle described, bool reads_weight) {
    static PythonFunctions functions;
    detail::register_matrix_rule(to_user_rule(described), reads_weight, functions);
  });
  module.def("user_state_specs", [](const std::string& name, const std::string& kind, const Extents& shape,
                                    const std::string& state_dtype) {
    return detail::user_state_specs({name, kind}, Shape(shape), state_dtype);
  });
  module.def("matrix_stacks", [](nb::handle group, const std::string& rule, const Extents& shape) {
    std::vector<Extents> stacks;
    for (const Shape& stack : detail::matrix_stacks(read_group(group, rule), Shape(shape)))
      stacks.emplace_back(stack.begin(), stack.end());
    return stacks;
  });
}

}  // namespace schuss::python
