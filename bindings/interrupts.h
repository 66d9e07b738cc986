/// `with Uninterrupted():` puts Ctrl-C off until the block has ended.
#pragma once

#include <nanobind/nanobind.h>

namespace schuss::python {

void bind_interrupts(nanobind::module_& module);

}  // namespace schuss::python
