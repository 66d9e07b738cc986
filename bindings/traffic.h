/// The benchmark's ceiling: a loop that moves a step's bytes and computes nothing.
#pragma once

#include <nanobind/nanobind.h>

namespace schuss::python {

void bind_traffic(nanobind::module_& module);

}  // namespace schuss::python
