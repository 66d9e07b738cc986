#pragma once

#include "cpu/instruction_sets.h"
#include "registry/rule_table.h"

namespace schuss::cpu {

/// The faster loops that can serve this sweep.
u32 loops_for(const KernelKey& key);

/// The module of a rule with code: one built ahead of time, from the cache, or else from the C++ compiler. It
/// stays loaded. Throws Error if it cannot be compiled.
const RuleModule& load_module(const RuleInfo& rule, const InstructionSet& set, u32 loops);

}  // namespace schuss::cpu
