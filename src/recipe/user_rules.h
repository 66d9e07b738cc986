/// The way by which every rule that is not built in enters the registry.
#pragma once

#include "registry/rule_table.h"
#include "schuss/detail/user_rule.h"

namespace schuss {

/// Checks the names in `user`, and adds `rule` with its name, origin and digest.
void register_user_rule(const detail::UserRule& user, RuleInfo rule);

/// The same for a rule that `describe_rule` has read from a C++ header.
void register_header_rule(RuleInfo rule, const char* header, RuleCode code);

}  // namespace schuss
