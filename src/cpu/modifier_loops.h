/// The loops that apply the modifiers to one tile, whatever the rule. Part of kernels.cpp.
#pragma once

#include "cpu/summary.h"

namespace schuss::cpu {
namespace {

/// A tile between a pass that has left its change and the stored weight.
struct Modified {
  float *weight, *average;
  const float* grad;
  float* change;  ///< Under kUpdateNorm it is replaced by the update.
  float keep;
  float* terms[modifiers::kSums];
};

/// Gathers the terms of a dry run, or else writes the weight and its average.
template <u32 kActive>
void modify(const Modified& tile, int count, const TensorStep& step, modifiers::Factors factors) {
  const Modified o = tile;
  const float scale = step.grad_scale;
  const modifiers::Averaging averaging = step.averaging;
  for (i64 first = 0; first < count; first += kLanes) {
    if constexpr ((kActive & modifiers::kAverage) != 0) prefetch<kLanes>(o.average + first);
    SCHUSS_UNROLL
    for (i64 i = first; i < first + kLanes; i += kWidth) {
      rules::Element<Floats> e = {.weight = lane::read<Floats>(o.weight + i),
                                  .keep = o.keep,
                                  .change = lane::read<Floats>(o.change + i)};
      if constexpr ((kActive & modifiers::kCaution) != 0) e.grad = scale * lane::read<Floats>(o.grad + i);
      if constexpr ((kActive & modifiers::kDryRun) != 0) {
        modifiers::gather_sums(kActive, e);
        for (int s = 0; s < modifiers::sum_count(kActive); ++s) lane::write(o.terms[s] + i, e.sum[s]);
      } else {
        const Floats weight = modifiers::new_weight(kActive, e, factors);
        lane::write(o.weight + i, weight);
        if constexpr ((kActive & modifiers::kUpdateNorm) != 0)
          lane::write(o.change + i, modifiers::update(kActive, e, factors));
        if constexpr ((kActive & modifiers::kAverage) != 0)
          lane::write(o.average + i, averaging(lane::read<Floats>(o.average + i), e.weight, weight));
      }
    }
  }
}

using Modifier = void (*)(const Modified&, int count, const TensorStep&, modifiers::Factors);

template <u32 kActive = modifiers::kDryRun | modifiers::kNeedSums>
Modifier modifier_for(u32 active) {
  constexpr bool kOccurs =
      kActive < modifiers::kDryRun || (kActive & ~modifiers::kNeedSums) == modifiers::kDryRun;
  if constexpr (kActive == 0) {
    return nullptr;
  } else if constexpr (kOccurs) {
    return active == kActive ? modify<kActive> : modifier_for<kActive - 1>(active);
  } else {
    return modifier_for<kActive - 1>(active);
  }
}

}  // namespace
}  // namespace schuss::cpu
