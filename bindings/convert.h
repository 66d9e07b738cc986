/// Conversion between storage formats, for _formats.py.
#pragma once

#include <nanobind/nanobind.h>

namespace schuss::python {

void bind_convert(nanobind::module_& module);

}  // namespace schuss::python
