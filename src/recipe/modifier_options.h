/// Reads a group's modifiers, and refuses those that have no meaning beside its rule or each other.
#pragma once

#include "recipe/settings.h"

namespace schuss {

/// The schedules have been read.
void describe_modifiers(OptionReader& option, Settings& settings);
/// The rule's options and the rate have been read too.
void check_modifiers(const OptionReader& option, Settings& settings);

}  // namespace schuss
