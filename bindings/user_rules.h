#pragma once

#include <nanobind/nanobind.h>

#include "schuss/detail/user_rule.h"

namespace schuss::python {

/// From the result of `Signature.describe`.
detail::UserRule to_user_rule(nanobind::handle described);

}  // namespace schuss::python
