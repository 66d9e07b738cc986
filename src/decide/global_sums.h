/// The stages for a rule with kGlobalSums, which run between its first pass and `settle`.
#pragma once

#include "decide/decide.h"

namespace schuss {

/// Adds up the sums of the tensors on this device, which by now are those of whole tensors. One team.
template <class Team>
SCHUSS_INLINE void total_rule_sums(const Launch& l, Team& team) {
  for (int s = 0; s < rules::kMaxSums; ++s) {
    const bool is_gathered = (l.columns >> (column::kRuleSums + s) & 1) != 0;
    double sum = 0;
    for (i32 i = team.rank; is_gathered && i < l.tensor_count; i += team.size) {
      const TensorRecord& t = l.tensors[i];
      if (t.counted && shares_counters(l, t.group) && l.tensor_steps[t.id].active)
        sum += l.sum(column::kRuleSums + s, t.id);
    }
    sum = team.sum(sum);
    if (team.rank == 0) l.report->rule_sums.values[s] = sum;
  }
}

/// Adds the ranks' totals in rank order, and hands them to the rule. One team.
template <class Team>
SCHUSS_INLINE void advance_by_sums(const Launch& l, Team& team) {
  if (team.rank != 0) return;
  RuleSums& sums = l.report->rule_sums;
  if (l.ranks > 0) sums = {};
  for (i32 rank = 0; rank < l.ranks; ++rank) sums.add(reinterpret_cast<const RuleSums*>(l.gathered)[rank]);
  const i32 first = l.step->global_group;
  rules::All::at(l.groups[first].rule, [&]<class Rule>(Rule) {
    if constexpr (Rule::kGlobalSums)
      Rule::advance_by_sums(options_of<Rule>(l, first), sums.values, l.counters[first].values);
  });
  share_counters(l);
}

}  // namespace schuss
