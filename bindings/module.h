#pragma once

#include <nanobind/nanobind.h>

#include "schuss/algebra.h"

namespace schuss::python {

// Each adds to the module what the file of its name holds.
void bind_convert(nanobind::module_& module);
void bind_engine(nanobind::module_& module);
void bind_interrupts(nanobind::module_& module);
void bind_matrix_costs(nanobind::module_& module);
void bind_recipe(nanobind::module_& module);
void bind_traffic(nanobind::module_& module);
void bind_user_matrix_rules(nanobind::module_& module);
void bind_user_rules(nanobind::module_& module);

/// torch's kernels, on the CPU and on CUDA. It takes the GIL for each call.
LinearAlgebra& torch_algebra();

}  // namespace schuss::python
