/// Builds a rule's loops: in kernels.cpp for the built-in rules, and in a module of its own for a user's.
/// A module has no threads, and none of the loops for codecs, sums and modifiers.
#pragma once

#include "cpu/int8_pass.h"
#include "cpu/passes.h"
#include "decide/rule_calls.h"

namespace schuss::cpu {
namespace {

SCHUSS_INLINE constexpr bool is_step(const char* operation) {
  return __builtin_strcmp(operation, "step") == 0;
}

template <class Rule, u32 kLoops>
SCHUSS_INLINE PassLoops loops_of(const KernelKey& key, const TensorStep& step) {
  PassLoops loops;
  Rule::Passes::at(key.pass, [&]<class Pass>(Pass) {
    constexpr bool kSums = Pass::kAccess.sums > 0;
    loops.access = Pass::kAccess;
    loops.general = key.sums > 0 ? run_pass<Rule, Pass, kSums> : run_pass<Rule, Pass, false>;
    if constexpr (has(Pass::kAccess.writes, 0) && is_step(Pass::kAccess.operation)) {
      if (key.modifiers != 0) loops.general = run_pass<Rule, Pass, kSums, formats::Fp32, formats::Fp32, true>;
    }
    if (key.modifiers != 0) return;
    if constexpr ((kLoops & kDirectLoops) != 0) loops.direct = direct_runner<Rule, Pass>(key);
    if constexpr ((kLoops & kInt8Loops) != 0) loops.int8 = int8_runner<Rule, Pass>(key, step);
  });
  return loops;
}

template <class Rule, RuleCall kCall>
void call_on_one_thread(const Launch& l, i32 group, const TensorRecord* t) {
  TeamOfOne team;
  call_rule<Rule, kCall>(l, group, t, team);
}

template <class Rule, u32 kLoops>
constexpr RuleModule module_of() {
  static_assert(!Rule::kGlobalSums, "sums over all tensors are only for built-in rules");
  return {[](const KernelKey& key, const TensorStep& step) { return loops_of<Rule, kLoops>(key, step); },
          {call_on_one_thread<Rule, RuleCall::kAdvance>, call_on_one_thread<Rule, RuleCall::kPrepare>,
           call_on_one_thread<Rule, RuleCall::kSettle>}};
}

}  // namespace
}  // namespace schuss::cpu
