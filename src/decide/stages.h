/// The small stages between sweeps. Each runs as some number of teams (see decide.h), and adds in an order
/// that depends on nothing but the tensors' sizes.
#pragma once

#include "decide/decide.h"
#include "decide/global_sums.h"
#include "decide/modifier_stages.h"
#include "decide/recode.h"

namespace schuss {

enum class Stage : u8 {
  kFold,
  kFoldLines,
  kCombine,
  kTotal,
  kDecide,
  kTotalRuleSums,
  kAdvanceBySums,
  kSettle,
  kFoldMatrices,
  kSettleModifiers,
  kUndo,
  kRecode
};

/// From chunks to tensors. One team per job and column.
template <class Team>
SCHUSS_INLINE void fold(const Launch& l, i64 number, Team& team) {
  const Job& job = l.jobs[number % l.job_count];
  const TensorRecord& t = l.tensors[job.tensor];
  int which = 0;
  for (i64 before = number / l.job_count; (l.columns >> which & 1) == 0 || before-- > 0;) ++which;
  const double* partials = &l.partial(which, job.first_chunk);
  double value = column::neutral(which);
  for (i64 i = team.rank; i < job.chunks; i += team.size) value = column::combine(which, value, partials[i]);
  value = column::is_maximum(which) ? team.max(value) : team.sum(value);
  if (team.rank != 0) return;
  l.sum(which, t.id) = value;
  if (which == column::kGrad) l.sum(column::kPresent, t.id) = t.has_grad ? 1 : 0;
}

/// From chunks to the rows and columns of the whole tensor. Those that lie on other ranks get zero.
template <class Team>
SCHUSS_INLINE void fold_lines(const Launch& l, i64 number, Team& team) {
  const Job& job = l.jobs[number / kLineTeams];
  const TensorRecord& t = l.tensors[job.tensor];
  const i64 rows = t.whole.matrices * t.whole.rows;
  for (i64 line = number % kLineTeams * team.size + team.rank; line < t.whole.lines();
       line += kLineTeams * team.size) {
    const bool is_row = line < rows;
    const i64 index = is_row ? line : line - rows;
    const i64 per_matrix = is_row ? t.whole.rows : t.whole.columns;
    const i64 matrix = index / per_matrix - t.first.matrices;
    const i64 local = index % per_matrix - (is_row ? t.first.rows : t.first.columns);
    double sum = 0;
    if (job.chunks > 0 && matrix >= 0 && matrix < t.local.matrices && local >= 0 &&
        local < (is_row ? t.local.rows : t.local.columns)) {
      const float* partials = l.line_partials + (is_row ? job.row_partial(matrix, local, 0)
                                                        : job.column_partial(matrix, local, 0));
      const i64 stride = t.local.matrices * (is_row ? t.local.rows : t.local.columns);
      const i64 count = is_row ? job.strips() : job.bands();
      for (i64 i = 0; i < count; ++i) sum += partials[i * stride];
    }
    l.line_totals()[t.lines + line] = sum;
  }
}

/// From shards to whole tensors, in rank order, so that every rank gets the same bits. One team per job.
template <class Team>
SCHUSS_INLINE void combine(const Launch& l, i64 number, Team& team) {
  const TensorRecord& t = l.tensors[l.jobs[number].tensor];
  if ((t.sharded_over >> l.axis & 1) == 0) return;
  const i64 lines = l.line_sums ? t.line_count() : 0;
  for (i64 i = team.rank; i < column::kCount + lines; i += team.size) {
    const bool is_line = i >= column::kCount;
    if (!is_line && (l.columns >> i & 1) == 0) continue;
    const int which = is_line ? column::kRuleSums : int(i);
    double& sum = is_line ? l.line_totals()[t.lines + i - column::kCount] : l.sum(which, t.id);
    const double* parts = l.gathered + (&sum - l.sums - l.gathered_first);
    sum = column::neutral(which);
    for (i32 rank = 0; rank < l.ranks; ++rank)
      sum = column::combine(which, sum, parts[rank * l.gathered_count]);
  }
}

/// Hands a pass's sums to the rule. One team per job.
template <class Team>
SCHUSS_INLINE void settle(const Launch& l, i64 number, Team& team) {
  const TensorRecord& t = l.tensors[l.jobs[number].tensor];
  if (l.tensor_steps[t.id].active && t.whole.elements() > 0)
    call_rule_of<RuleCall::kSettle>(l, t.group, &t, team);
}

/// One team per Undo::kChunk elements.
template <class Team>
SCHUSS_INLINE void undo(const Launch& l, i64 number, Team& team) {
  const Undo& u = l.undo;
  const double norm = u.norm != nullptr ? *u.norm : 1;
  if (l.tensor_steps[u.id].active && norm > 0 && is_finite(norm)) return;
  if (!is_finite(norm) && number == 0 && team.rank == 0 && l.notices->failed_decomposition == 0)
    l.notices->failed_decomposition = u.id + 1;
  const i64 end = lesser(u.elements, (number + 1) * Undo::kChunk);
  for (i64 i = number * Undo::kChunk + team.rank; i < end; i += team.size)
    u.out[i] = u.previous != nullptr ? u.previous[i] : 0;
}

template <class Team>
SCHUSS_INLINE void run_stage(Stage stage, const Launch& l, i64 number, Team& team) {
  switch (stage) {
    case Stage::kFold:
      return fold(l, number, team);
    case Stage::kFoldLines:
      return fold_lines(l, number, team);
    case Stage::kCombine:
      return combine(l, number, team);
    case Stage::kTotal:
      return total(l, team);
    case Stage::kDecide:
      return decide(l, team);
    case Stage::kTotalRuleSums:
      return total_rule_sums(l, team);
    case Stage::kAdvanceBySums:
      return advance_by_sums(l, team);
    case Stage::kSettle:
      return settle(l, number, team);
    case Stage::kFoldMatrices:
      return fold_matrices(l, number, team);
    case Stage::kSettleModifiers:
      return settle_modifiers(l, number, team);
    case Stage::kUndo:
      return undo(l, number, team);
    case Stage::kRecode:
      return recode(l, number, team);
  }
}

}  // namespace schuss
