#pragma once

#include "options/option_reader.h"
#include "schuss/detail/user_rule.h"

namespace schuss {

/// The clean value of an option of a user's rule. Its numbers may be infinite, as a threshold often is.
Value read_user_option(OptionReader& reader, const detail::UserOption& option);

}  // namespace schuss
