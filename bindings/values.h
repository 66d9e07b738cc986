/// Python's plain data to and from schuss::Value.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "schuss/value.h"

namespace schuss::python {

namespace nb = nanobind;

/// Anything with __index__ or __float__, such as a NumPy number or a one-element tensor, is a number.
/// `key` names the value in errors.
Value to_value(nb::handle object, std::string_view key);
Dict to_dict(nb::handle mapping);

nb::object to_python(const Value& value);

}  // namespace schuss::python
