/// Recipes, their plans and their scheduled values.
#pragma once

#include <nanobind/nanobind.h>

namespace schuss::python {

void bind_recipe(nanobind::module_& module);

}  // namespace schuss::python
