/// Where the stages call a rule's scalar functions. A user's rule is compiled into these on its own.
#pragma once

#include "decide/tables.h"

namespace schuss {

SCHUSS_INLINE rules::Step rule_step(const Launch& l, const TensorRecord& t) {
  const GroupStep& group = l.group_steps[t.group];
  return {.count = i64(*t.step),
          .lr = group.lr,
          .weight_decay = group.weight_decay * t.decay_factor,
          .elements = double(t.whole.elements()),
          .dimensions = t.dimensions,
          .factored = t.line_state[0] != nullptr,
          .counters = l.counters[t.group].values,
          .scalars = t.scalars};
}

/// A group's options, with this step's values of those that follow a schedule.
template <class Rule>
SCHUSS_INLINE typename Rule::Options options_of(const Launch& l, i32 group) {
  auto options = l.groups[group].options.get<typename Rule::Options>();
  const auto set = [](double* option, double value) {
    if (option != nullptr && value != kUnset) *option = value;
  };
  set(Rule::momentum_of(options), l.group_steps[group].momentum);
  set(Rule::beta2_of(options), l.group_steps[group].beta2);
  return options;
}

template <class Rule, class Team>
SCHUSS_INLINE void settle_lines(const Launch& l, const TensorRecord& t, const typename Rule::Coefficients& c,
                                Team& team) {
  const auto [matrices, rows, columns] = t.whole;
  for (i64 matrix = 0; matrix < matrices; ++matrix) {
    float* state = t.line_state[0] + matrix * rows;
    i64 line = t.lines + matrix * rows;
    double sum = 0;
    for (i64 i = team.rank; i < rows; i += team.size) {
      sum += state[i] = Rule::line(state[i], float(l.line_totals()[line + i] / double(columns)), c);
    }
    const auto mean = float(team.sum(sum) / double(rows));
    for (i64 i = team.rank; i < rows; i += team.size)
      l.line_factors[line + i] = Rule::row_factor(state[i], mean, c);

    state = t.line_state[1] + matrix * columns;
    line = t.lines + matrices * rows + matrix * columns;
    for (i64 i = team.rank; i < columns; i += team.size) {
      state[i] = Rule::line(state[i], float(l.line_totals()[line + i] / double(rows)), c);
      l.line_factors[line + i] = Rule::column_factor(state[i], c);
    }
  }
}

/// Hands a pass's sums to the rule.
template <class Rule, class Team>
SCHUSS_INLINE void settle_tensor(const Launch& l, const TensorRecord& t, Team& team) {
  TensorStep& step = l.tensor_steps[t.id];
  auto coefficients = step.coefficients.get<typename Rule::Coefficients>();
  if constexpr (Rule::kLines[0] != nullptr) {
    if (l.line_sums) settle_lines<Rule>(l, t, coefficients, team);
  }
  team.sync();
  if (team.rank != 0) return;
  double sums[rules::kMaxSums] = {};
  for (int i = 0; i < rules::kMaxSums; ++i) {
    if ((l.columns >> (column::kRuleSums + i) & 1) != 0) sums[i] = l.sum(column::kRuleSums + i, t.id);
  }
  Rule::settle(coefficients, options_of<Rule>(l, t.group), rule_step(l, t), l.pass,
               Rule::kGlobalSums ? l.report->rule_sums.values : sums);
  step.coefficients.set(coefficients);
}

/// kAdvance is for a group and has no tensor. A whole team runs kSettle, and one thread each of the others.
enum class RuleCall : u8 { kAdvance, kPrepare, kSettle };

template <class Rule, RuleCall kCall, class Team>
SCHUSS_INLINE void call_rule(const Launch& l, i32 group, const TensorRecord* t, Team& team) {
  if constexpr (kCall == RuleCall::kAdvance) {
    Rule::advance(options_of<Rule>(l, group), l.group_steps[group].lr, l.counters[group].values);
  } else if constexpr (kCall == RuleCall::kPrepare) {
    l.tensor_steps[t->id].coefficients.set(Rule::prepare(options_of<Rule>(l, group), rule_step(l, *t)));
  } else {
    settle_tensor<Rule>(l, *t, team);
  }
}

}  // namespace schuss
