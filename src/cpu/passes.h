/// The loops that run a rule's pass, and the modifiers, over one tile. Part of kernels.cpp.
#pragma once

#include "cpu/rule_module.h"
#include "cpu/streams.h"

namespace schuss::cpu {
namespace {

/// Reads the weight and the gradient through codecs, and leaves all that it writes in `planes`, or with
/// `kLeavesChange` in `outputs`.
template <class Rule, class Pass, bool kSums, class Weight = formats::Fp32, class Grad = formats::Fp32,
          bool kLeavesChange = false>
void run_pass(const Operands& operands, int count, const TensorStep& step) {
  constexpr rules::Access kAccess = Pass::kAccess;
  constexpr int kStride = std::is_same_v<Weight, formats::Fp32> ? kLanes : kBatch;
  const Operands o = operands;
  const Stored<Weight> weight(o.weight, o.offset);
  const Stored<Grad> grad(o.grad, o.offset);
  const auto coefficients = step.coefficients.get<typename Rule::Coefficients>();
  const float scale = step.grad_scale;
  const float limit = step.grad_limit;
  float keep = 1;
  const auto run_vector = [&](i64 i) __attribute__((always_inline)) {
    rules::Element<Floats> e = {};
    Floats* const values[] = {&e.weight, &e.state[0], &e.state[1], &e.state[2], &e.state[3]};
    if constexpr (kAccess.grad) e.grad = lane::clamp(scale * grad.decode(i), limit);
    SCHUSS_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      if (has(kAccess.reads | kAccess.writes, p))
        *values[p] = p == 0 ? weight.decode(i) : lane::read<Floats>(o.planes[p] + i);
    }
    if constexpr (kAccess.line_factors) {
      e.row = lane::splat<Floats>(o.row);
      e.column = lane::read<Floats>(o.columns + i);
    }
    Pass::run(e, coefficients);
    if constexpr (has(kAccess.writes, 0)) e.weight = kLeavesChange ? e.change : rules::new_weight(e);
    keep = e.keep;
    // Last plane first: with no other store before it, the compiler drops the store of one that is unchanged.
    SCHUSS_UNROLL
    for (int p = kPlanes - 1; p >= 0; --p) {
      if (has(kAccess.writes, p)) lane::write((kLeavesChange ? o.outputs : o.planes)[p] + i, *values[p]);
    }
    SCHUSS_UNROLL
    for (int s = 0; s < (kSums ? kAccess.sums : 0); ++s) lane::write(o.terms[s] + i, e.sum[s]);
    if constexpr (kAccess.line_sums) lane::write(o.line + i, e.line);
  };
  for (i64 i = 0; i < count; i += kStride) {
    if constexpr (kAccess.grad) grad.template prefetch<kStride>(i);
    if constexpr (has(kAccess.reads | kAccess.writes, 0)) weight.template prefetch<kStride>(i);
    SCHUSS_UNROLL
    for (int p = 1; p < kPlanes; ++p) {
      if (has(kAccess.reads | kAccess.writes, p)) prefetch<kStride>(o.planes[p] + i);
    }
    SCHUSS_UNROLL
    for (int k = 0; k < kStride; k += kWidth) run_vector(i + k);
  }
  if constexpr (kLeavesChange) *o.keep = keep;
}

/// The pass for whole tiles of the usual bf16 formats, which it decodes while its divisions are under way.
template <class Rule, class Pass>
Runner direct_runner(const KernelKey& key) {
  using formats::Bf16, formats::Split;
  if constexpr (Pass::kAccess.grad && has(Pass::kAccess.writes, 0)) {
    if (key.grad != formats::kBf16 || !has(key.reads, 0) || key.summarise != 0 || key.sums > 0)
      return nullptr;
    if (key.planes[0] == formats::kStochasticBf16) return run_pass<Rule, Pass, false, Bf16, Bf16>;
    if (key.planes[0] == formats::kSplit16) return run_pass<Rule, Pass, false, Split<i16>, Bf16>;
    if (key.planes[0] == formats::kSplit8) return run_pass<Rule, Pass, false, Split<i8>, Bf16>;
  }
  return nullptr;
}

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
