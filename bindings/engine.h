#pragma once

#include <nanobind/nanobind.h>

namespace schuss::python {

void bind_engine(nanobind::module_& module);

}  // namespace schuss::python
