/// The step's scalar logic, from the sums of the first sweep to the coefficients of the second.
///
/// It runs on the device that holds the tensors, so the host never has to wait for a sum. A Team is the
/// threads that run it together: one on the CPU, a block on CUDA. It has `rank`, `size`, `sync()` and
/// `call_user_rule`, and the reductions `sum(x)` and `max(x)`, whose results every member gets.
#pragma once

#include "decide/rule_calls.h"
#include "decide/suspects.h"
#include "rules/rules.h"

namespace schuss {

/// min(1, limit / (norm + 1e-6)), as torch, OLMo, Megatron and DeepSpeed all have it. NaN stays NaN.
SCHUSS_INLINE double clip_factor(double limit, double norm) { return lesser(limit / (norm + 1e-6), 1.0); }

/// Calls the group's rule. The team knows how to reach those that are not built in.
template <RuleCall kCall, class Team>
SCHUSS_INLINE void call_rule_of(const Launch& l, i32 group, const TensorRecord* t, Team& team) {
  const i32 rule = l.groups[group].rule;
  if (rule >= rules::All::kSize) return team.template call_user_rule<kCall>(l, group, t);
  rules::All::at(rule, [&]<class Rule>(Rule) { call_rule<Rule, kCall>(l, group, t, team); });
}

SCHUSS_INLINE bool shares_counters(const Launch& l, i32 group) {
  return l.step->global_group >= 0 && l.groups[group].rule == l.groups[l.step->global_group].rule;
}

/// Hands the counters of the first group with global sums to the others, among which one may be new.
SCHUSS_INLINE void share_counters(const Launch& l) {
  for (i32 i = l.step->global_group + 1; l.step->global_group >= 0 && i < l.group_count; ++i) {
    if (shares_counters(l, i)) l.counters[i] = l.counters[l.step->global_group];
  }
}

/// Until `judge` moves it on, the scale of this step's gradients.
SCHUSS_INLINE double loss_scale_of(const Launch& l) {
  const LossScaleOptions& options = l.step->loss_scale;
  return (options.dynamic ? l.progress->loss_scale.scale : options.initial) * l.step->grad_scale.read();
}

/// Adds up the tensors on this device. Squares of floats cannot overflow a double, so a sum is finite
/// exactly when every element is.
template <class Team>
SCHUSS_INLINE void total(const Launch& l, Team& team) {
  Totals own = {};
  for (i32 i = team.rank; l.step->measured && i < l.tensor_count; i += team.size) {
    const TensorRecord& t = l.tensors[i];
    const double squares = l.sum(column::kGrad + column::kSquares, t.id);
    if (t.counted) own.add({squares, l.step->metrics ? l.sum(column::kZeros, t.id) : 0});
    if (!is_finite(squares)) own.nonfinite += 1;
  }
  Totals all = {team.sum(own.squares), team.sum(own.zeros), team.sum(own.nonfinite)};
  if (l.step->totalled && l.step->skip_nonfinite)
    all.rise = next_suspect(l, team, loss_scale_of(l), before_all_suspects()).rise();
  if (team.rank == 0) l.report->totals = all;
}

SCHUSS_INLINE double total_norm(const Report& report) { return sqrt(report.squares) / report.loss_scale; }

SCHUSS_INLINE Skip find_spike(const StepRecord& step, Progress& progress, SkipNotice& notice) {
  if (!is_finite(notice.loss.value)) return Skip::kLoss;
  const auto compare = [&](History& history, SkipNotice::Judged& judged) {
    judged.threshold = history.threshold(step.skip_sigma, step.skip_window);
    history.push(judged.value, step.skip_window);
  };
  compare(progress.norms, notice.norm);
  if (step.has_loss) compare(progress.losses, notice.loss);
  return notice.norm.is_spike() || notice.loss.is_spike() ? Skip::kSpike : Skip::kNone;
}

/// For a notice, from 1. `attempts` lacks the steps that the host's loss scaler has skipped, while `skips`
/// has them. A step in parts can be both an update and a skip, so there those two cannot be added.
SCHUSS_INLINE i64 step_number(const Launch& l) {
  const Clock& clock = l.report->clock;
  return 1 +
         (l.step->in_parts() ? clock.attempts : greater(clock.attempts, clock.updates + l.progress->skips));
}

/// Decides whether to skip, and moves the clock and the loss scale.
SCHUSS_INLINE void judge(const Launch& l) {
  const StepRecord& step = *l.step;
  Progress& progress = *l.progress;
  Report& report = *l.report;
  if (step.kind != StepRecord::kNextPart) {
    report = {.totals = report.totals, .clock = progress.clock, .loss_scale = loss_scale_of(l)};
    report.clock.batch_tokens = step.tokens;
  }
  Totals totals = l.ranks > 0 ? Totals{} : report.totals;
  for (i32 rank = 0; rank < l.ranks; ++rank) totals.add(reinterpret_cast<const Totals*>(l.gathered)[rank]);
  report.squares += totals.squares;
  report.zeros += totals.zeros;
  if (step.found_inf.read() != 0) {
    report.skip = Skip::kScaler;
    ++progress.skips;
    return;
  }

  SkipNotice& notice = report.notice;
  notice.loss = {step.has_loss ? step.loss.read() : 0, kHuge};
  notice.norm = {total_norm(report), kHuge};
  Skip skip = step.skip_nonfinite && totals.nonfinite > 0 ? Skip::kGradient : Skip::kNone;
  if (step.kind == StepRecord::kWhole) {
    if (step.loss_scale.dynamic) progress.loss_scale.advance(step.loss_scale, totals.nonfinite > 0);
    if (skip == Skip::kNone && step.skip_sigma != kUnset) skip = find_spike(step, progress, notice);
  }
  report.has_new_notice = skip != Skip::kNone && report.skip == Skip::kNone;
  if (report.has_new_notice) {
    report.skip = notice.reason = skip;
    notice.step = step_number(l);
    notice.is_operation = step.kind == StepRecord::kOperation;
    notice.skips = progress.skips += notice.is_operation ? 0 : 1;
    notice.loss_scale = report.loss_scale;
    notice.devices = step.devices;
  }
  if (step.kind == StepRecord::kWhole || step.kind == StepRecord::kFirstPart) {
    const bool applied = skip == Skip::kNone || step.kind == StepRecord::kFirstPart;
    progress.clock.attempts += 1;
    progress.clock.attempt_tokens += step.tokens;
    progress.clock.updates += applied ? 1 : 0;
    progress.clock.update_tokens += applied ? step.tokens : 0;
  }
}

template <class Team>
SCHUSS_INLINE void decide_group(const Launch& l, i32 index, Team& team) {
  const GroupRecord& group = l.groups[index];
  const Report& report = *l.report;
  double values[GroupRecord::kSchedules] = {1, 1, 1, kUnset, kUnset};
  for (int i = 0; i < GroupRecord::kSchedules; ++i) {
    if (group.schedules[i] >= 0)
      values[i] = evaluate_schedule(l.schedules + group.schedules[i], report.clock);
  }
  const double clip = values[GroupRecord::kClip];
  const double lr = group.lr.read() * values[GroupRecord::kLr];
  const double correction = group.corrects_decay ? lr / group.max_lr : 1;  // AdamC, arXiv:2506.02285
  const GroupStep step = {.lr = lr,
                          .weight_decay = group.weight_decay * values[GroupRecord::kWeightDecay] * correction,
                          .clip_factor = group.max_grad_norm == kUnset
                                             ? 1
                                             : clip_factor(group.max_grad_norm * clip, total_norm(report)),
                          .max_grad_norm_ratio = group.max_grad_norm_ratio * clip,
                          .momentum = values[GroupRecord::kMomentum],
                          .beta2 = values[GroupRecord::kBeta2]};
  l.group_steps[index] = step;
  if (l.progress->clock.updates == report.clock.updates) return;
  call_rule_of<RuleCall::kAdvance>(l, index, nullptr, team);
}

/// OLMo's clipping against a running average of the tensor's own norm. An average of 0 is one not yet set,
/// and the very first gradient, which tends to be far larger than the rest, does not set it.
SCHUSS_INLINE double clip_adaptively(const Launch& l, const TensorRecord& t, TensorStep& out) {
  const double norm = sqrt(l.sum(column::kGrad + column::kSquares, t.id)) / l.report->loss_scale;
  const double average = *t.norm_average == 0 ? norm : *t.norm_average;
  const double factor = clip_factor(l.group_steps[t.group].max_grad_norm_ratio * average, norm);
  const double beta = l.groups[t.group].grad_norm_beta;
  out.norm_average = float(beta * average + (1 - beta) * factor * norm);
  if (l.step->kind != StepRecord::kOperation && l.report->clock.updates > 0)
    *t.norm_average = out.norm_average;
  return factor;
}

/// Returns the tensor's clip factor, or kUnset if it is not clipped by a norm.
template <class Team>
SCHUSS_INLINE double decide_tensor(const Launch& l, const TensorRecord& t, Team& team) {
  const StepRecord& step = *l.step;
  const GroupRecord& group = l.groups[t.group];
  TensorStep& out = l.tensor_steps[t.id];
  if (t.restart) *t.step = 0;
  if (t.restart_average) *t.average_started = 0;
  if (t.norm_average != nullptr) out.norm_average = *t.norm_average;

  const bool present = step.measured ? l.sum(column::kPresent, t.id) > 0 : t.has_grad;
  // Earlier parts of a step cannot be taken back, so there each tensor is skipped on its own account.
  const bool skipped = step.in_parts()
                           ? step.skip_nonfinite && !is_finite(l.sum(column::kGrad + column::kSquares, t.id))
                           : l.report->skip != Skip::kNone;
  out.active = step.needs_grad ? present && !skipped : *t.step > 0;
  if (!out.active) return kUnset;
  if (step.skip_nonfinite && step.kind != StepRecord::kOperation) track_usual_norm(l, t.id);

  const bool adaptive = t.norm_average != nullptr && step.measured;
  const double factor = adaptive ? clip_adaptively(l, t, out) : l.group_steps[t.group].clip_factor;
  out.grad_scale = float((group.maximize ? -factor : factor) / l.report->loss_scale);
  out.grad_limit =
      group.max_grad_value == kUnset ? lane::bit_cast<float>(0x7f800000U) : float(group.max_grad_value);
  if (t.started != nullptr && *t.started == 0) {
    *t.started = 1;
    *t.step = 0;
  } else if (step.kind != StepRecord::kOperation) {
    *t.step += 1;
  }
  out.count = *t.step;
  // An empty shard has no `average`, but its flag must agree with the other ranks.
  if (t.average_started != nullptr && step.kind != StepRecord::kOperation) {
    out.averaging = {float(1 - group.ema_decay), *t.average_started == 0};
    *t.average_started = 1;
  }
  out.noise_key = formats::noise_key(group.seed + u64(l.pass), u32(t.id), u64(*t.step));
  call_rule_of<RuleCall::kPrepare>(l, t.group, &t, team);
  return adaptive || group.max_grad_norm != kUnset ? factor : kUnset;
}

template <class Team>
SCHUSS_INLINE void decide(const Launch& l, Team& team) {
  if (!l.step->totalled) total(l, team);
  if (team.rank == 0) {
    judge(l);
    share_counters(l);
  }
  team.sync();
  if (l.report->has_new_notice) post_skip(l, team);
  if (l.step->kind != StepRecord::kNextPart) {
    for (i32 i = team.rank; i < l.group_count; i += team.size) decide_group(l, i, team);
  }
  team.sync();
  double clipped = 0;
  double clippable = 0;
  for (i32 i = team.rank; i < l.tensor_count; i += team.size) {
    const double factor = decide_tensor(l, l.tensors[i], team);
    clippable += factor != kUnset ? 1 : 0;
    clipped += factor != kUnset && factor < 1 ? 1 : 0;
  }
  clipped = team.sum(clipped);
  clippable = team.sum(clippable);
  if (team.rank != 0) return;
  l.report->skips = l.progress->skips;
  l.report->clipped += clipped;
  l.report->clippable += clippable;
}

}  // namespace schuss
