/// Recipes, their plans and their scheduled values.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "schuss/detail/missing_key.h"
#include "schuss/plan.h"
#include "schuss/recipe.h"
#include "values.h"

namespace schuss::python {
namespace {

/// The fields of _model.Described, in order.
using Described =
    std::tuple<std::string, std::vector<std::int64_t>, std::string, std::vector<std::string>, bool, bool,
               std::optional<std::size_t>, std::optional<std::string>, std::int64_t>;

ParameterInfo to_info(nb::handle described) {
  auto [name, extents, dtype, classes, trainable, in_head, tied_to, expert_group, heads] =
      nb::cast<Described>(described);
  ParameterInfo info{.name = std::move(name),
                     .module_classes = std::move(classes),
                     .trainable = trainable,
                     .in_output_head = in_head,
                     .tied_to = tied_to,
                     .expert_group = std::move(expert_group),
                     .attention_heads = heads};
  if (extents.size() > Shape::kMaxDimensions) {
    throw Error("'" + info.name + "' has more than 8 dimensions. Reshape it.");
  }
  info.shape = Shape(extents);
  for (const DType known : {DType::float32, DType::bfloat16, DType::float16, DType::float64}) {
    if (dtype != name_of(known)) continue;
    info.dtype = known;
    return info;
  }
  if (trainable)
    throw Error("'" + info.name + "' is " + dtype + ", which cannot be trained. Cast or freeze it.");
  return info;
}

nb::tuple make_plan(const Recipe& recipe, const nb::list& described, const Predicates& predicates) {
  std::vector<ParameterInfo> parameters;
  parameters.reserve(described.size());
  for (const nb::handle item : described) parameters.push_back(to_info(item));
  const Plan result = plan(recipe, parameters, predicates);

  nb::list groups;
  for (const PlannedGroup& group : result.groups) {
    Dict options = group.options;
    options.update(group.labels);
    nb::list roles;
    for (const std::size_t member : group.members) roles.append(name_of(result.roles[member]));
    groups.append(nb::make_tuple(group.members, roles, group.entries, to_python(options), group.elements,
                                 group.state_bytes, group.reasons));
  }
  nb::dict left_out;
  for (const auto& [parameter, reason] : result.left_out)
    left_out[parameters[parameter].name.c_str()] = reason;
  return nb::make_tuple(groups, left_out, result.warnings);
}

}  // namespace

void bind_recipe(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& exception, void*) {
    try {
      std::rethrow_exception(exception);
    } catch (const detail::MissingKey& error) {
      const nb::object raised = nb::handle(PyExc_ValueError)(error.what());
      raised.attr("missing_key") = error.key;
      PyErr_SetObject(PyExc_ValueError, raised.ptr());
    }
  });
  nb::class_<Recipe>(module, "Recipe")
      .def("__init__", [](Recipe* self, nb::handle data,
                          nb::handle keywords) { new (self) Recipe(to_dict(data), to_dict(keywords)); })
      .def("to_dict", [](const Recipe& recipe) { return to_python(recipe.to_dict()); })
      .def("options", [](const Recipe& recipe) { return to_python(recipe.options()); })
      .def("lr_at", &Recipe::lr_at, nb::arg("updates"), nb::arg("tokens_per_step").none())
      .def("plan", &make_plan);
  module.def(
      "scheduled_value",
      [](nb::handle options, std::string_view key, std::int64_t updates, std::optional<std::int64_t> tokens) {
        return scheduled_value(to_dict(options), key, updates, tokens);
      },
      nb::arg("options"), nb::arg("key"), nb::arg("updates"), nb::arg("tokens_per_step").none());
  module.def("horizon_of", [](nb::handle options) { return horizon_of(to_dict(options)); });
}

}  // namespace schuss::python
