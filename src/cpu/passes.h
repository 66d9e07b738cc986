/// The loops that run a rule's pass over one tile.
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

}  // namespace
}  // namespace schuss::cpu
