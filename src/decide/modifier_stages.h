/// From the sums of a dry run to the modifiers' factors. A tensor has one set of sums, or under `hyperball`
/// one for each matrix of a stack. They lie, and cross ranks, where line sums do.
#pragma once

#include "decide/tables.h"

namespace schuss {

/// From chunks to matrices. Those that lie on other ranks get zero. kLineTeams teams per job.
template <class Team>
SCHUSS_INLINE void fold_matrices(const Launch& l, i64 number, Team& team) {
  const Job& job = l.jobs[number / kLineTeams];
  const TensorRecord& t = l.tensors[job.tensor];
  for (i64 matrix = number % kLineTeams; matrix < t.dry_matrices; matrix += kLineTeams) {
    const i64 chunks = t.dry_matrices > 1 ? job.bands() * job.strips() : job.chunks;
    const i64 first = t.dry_matrices > 1 ? (matrix - t.first.matrices) * chunks : 0;
    const bool is_local = first >= 0 && first < job.chunks;
    for (int s = 0; s < count_bits(l.columns); ++s) {
      double sum = 0;
      for (i64 i = team.rank; is_local && i < chunks; i += team.size)
        sum += l.partial(column::kRuleSums + s, job.first_chunk + first + i);
      sum = team.sum(sum);
      if (team.rank == 0) l.dry_sums(t, matrix)[s] = sum;
    }
  }
}

/// Replaces each matrix's sums by its factors. One team per job.
template <class Team>
SCHUSS_INLINE void settle_modifiers(const Launch& l, i64 number, Team& team) {
  const TensorRecord& t = l.tensors[l.jobs[number].tensor];
  if (!l.tensor_steps[t.id].active || t.whole.elements() == 0) return;
  for (i64 matrix = team.rank; matrix < t.dry_matrices; matrix += team.size) {
    double* sums = l.dry_sums(t, matrix);
    const modifiers::Factors factors =
        t.radii != nullptr ? modifiers::hyperball_factors(sums, t.radii[matrix], l.group_steps[t.group].lr,
                                                          l.groups[t.group].hyperball_eps)
                           : modifiers::caution_factors(sums, double(t.whole.elements()));
    sums[0] = factors.keep;
    sums[1] = factors.change;
  }
}

/// For the sweep, where `matrix` counts within this rank's part.
SCHUSS_INLINE modifiers::Factors modifier_factors(const Launch& l, const TensorRecord& t, i64 matrix) {
  if (t.dry_matrices == 0) return {};
  const double* factors = l.dry_sums(t, t.dry_matrices > 1 ? t.first.matrices + matrix : 0);
  return {float(factors[0]), float(factors[1])};
}

}  // namespace schuss
