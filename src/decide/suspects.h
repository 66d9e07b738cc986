/// Finds the tensors to name when a step is skipped: those whose gradient norm has risen most above its own
/// running average. That average decides nothing, so it is not saved.
#pragma once

#include "decide/tables.h"

namespace schuss {

SCHUSS_INLINE SkipNotice::Suspect suspect_of(const Launch& l, i64 id, double loss_scale) {
  return {id, sqrt(l.sum(column::kGrad + column::kSquares, id)) / loss_scale, l.usual_norms[id]};
}

SCHUSS_INLINE void track_usual_norm(const Launch& l, i64 id) {
  constexpr double kTake = 0.1;
  const auto [_, norm, usual] = suspect_of(l, id, l.report->loss_scale);
  l.usual_norms[id] = usual == 0 ? norm : usual + kTake * (norm - usual);
}

/// Every tensor comes after the first of these, and none after the second.
SCHUSS_INLINE constexpr SkipNotice::Suspect before_all_suspects() { return {-1, kHuge, 0}; }
SCHUSS_INLINE constexpr SkipNotice::Suspect after_all_suspects() { return {-1, 0, kHuge}; }

/// The tensor on this device that comes after `previous`, by falling rise and then by id.
template <class Team>
SCHUSS_INLINE SkipNotice::Suspect next_suspect(const Launch& l, Team& team, double loss_scale,
                                               const SkipNotice::Suspect& previous) {
  const auto precedes = [](double rise, double id, double other_rise, double other_id) {
    return rise > other_rise || (rise == other_rise && id < other_id);
  };
  double rise = -kHuge;
  double id = kHuge;
  for (i32 i = team.rank; i < l.tensor_count; i += team.size) {
    const i32 own = l.tensors[i].id;
    if (l.sum(column::kPresent, own) == 0) continue;
    const double own_rise = suspect_of(l, own, loss_scale).rise();
    if (!precedes(previous.rise(), double(previous.id), own_rise, own) || precedes(rise, id, own_rise, own))
      continue;
    rise = own_rise;
    id = own;
  }
  const double greatest = team.max(rise);
  const double first = -team.max(rise == greatest ? -id : -kHuge);
  return first == kHuge ? after_all_suspects() : suspect_of(l, i64(first), loss_scale);
}

/// Finishes the notice that `judge` has begun, and posts it.
template <class Team>
SCHUSS_INLINE void post_skip(const Launch& l, Team& team) {
  SkipNotice& notice = l.report->notice;
  SkipNotice::Suspect suspect = before_all_suspects();
  for (int i = 0; i < SkipNotice::kSuspects; ++i) {
    suspect = next_suspect(l, team, l.report->loss_scale, suspect);
    if (team.rank == 0) notice.suspects[i] = suspect;
  }
  if (team.rank != 0) return;
  notice.other_rank = SkipNotice::kNoRank;
  double rise = l.report->totals.rise;
  for (i32 rank = 0; rank < l.ranks; ++rank) {
    const double other = reinterpret_cast<const Totals*>(l.gathered)[rank].rise;
    if (other <= rise) continue;
    rise = other;
    notice.other_rank = l.ranks > 1 ? rank : SkipNotice::kUnknownRank;  // Replicas show as one rank.
  }
  l.notices->post(u32(++l.progress->notices), notice);
}

}  // namespace schuss
