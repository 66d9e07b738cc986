/// What the engine may do between a rule's `keep` and `change` and the stored weight, in this order.
///
///   caution       change <- change [change g > 0] / max(share of the elements that are kept, 1e-3)
///   cautious_wd   keep <- 1 where change p < 0
///   hyperball     q = p - lr R change / |change|;   p <- R q / |q|
///   ema_decay     average <- average + (1 - ema_decay) (p - average), from the new p
///
/// `caution` (arXiv:2411.16085) and `hyperball` need sums first. A dry run of the rule's last pass, which
/// stores nothing, gathers those. `cautious_wd` is from arXiv:2510.12402.
#pragma once

#include "rules/rule.h"

namespace schuss::modifiers {

constexpr u32 kCaution = 1, kCautiousDecay = 2, kHyperball = 4, kAverage = 8;
/// It changes nothing, but like a modifier it needs `keep` and `change`: it sums the squares of `update`.
constexpr u32 kUpdateNorm = 16;
/// These make a dry run, and this marks it.
constexpr u32 kNeedSums = kCaution | kHyperball, kDryRun = 32;

constexpr int kSums = 3;
static_assert(kSums <= rules::kMaxSums);

/// What a dry run's sums come to, for one matrix.
struct Factors {
  float keep = 1, change = 1;
};

/// The product of two numbers can underflow, but not that with a sign.
template <class V>
SCHUSS_INLINE V agreement(V change, V other) {
  return change * lane::sign(other);
}

/// A NaN stays, so that it shows in the weight.
template <class V>
SCHUSS_INLINE V masked(u32 active, const rules::Element<V>& e) {
  if ((active & kCaution) == 0) return e.change;
  return agreement(e.change, e.grad) <= 0.0F ? V{} : e.change;
}

template <class V>
SCHUSS_INLINE void gather_sums(u32 active, rules::Element<V>& e) {
  const V change = masked(active, e);
  if ((active & kHyperball) != 0) {  // It cancels caution's rescaling.
    e.sum[0] = e.weight * e.weight;
    e.sum[1] = e.weight * change;
    e.sum[2] = change * change;
  } else {
    e.sum[0] = change != 0.0F ? lane::splat<V>(1.0F) : V{};
  }
}

SCHUSS_INLINE constexpr int sum_count(u32 active) { return (active & kHyperball) != 0 ? kSums : 1; }

SCHUSS_INLINE Factors caution_factors(const double* sums, double elements) {
  return {1, float(1 / greater(sums[0] / elements, 1e-3))};
}

/// A radius of 0 has not been set yet.
SCHUSS_INLINE Factors hyperball_factors(const double* sums, float& radius, double lr, double eps) {
  if (radius == 0) radius = float(sqrt(sums[0]));
  if (sums[2] == 0) return {1, 0};
  const double step = fabs(lr) * radius / greater(sqrt(sums[2]), fabs(lr) * eps);
  const double squares = sums[0] - 2 * step * sums[1] + step * step * sums[2];
  const double shrink = radius / greater(sqrt(greater(squares, 0.0)), eps);
  return {float(shrink), float(step * shrink)};
}

template <class V>
SCHUSS_INLINE rules::Element<V> rescaled(u32 active, rules::Element<V> e, Factors factors) {
  e.change = masked(active, e);
  if ((active & kNeedSums) != 0) e.change *= factors.change;
  if ((active & kHyperball) != 0) e.keep = factors.keep;
  return e;
}

/// Chooses between a result with weight decay and one without.
template <class V>
SCHUSS_INLINE V unless_spared(u32 active, const rules::Element<V>& e, V decayed, V spared) {
  if ((active & kCautiousDecay) == 0) return decayed;
  return agreement(e.change, e.weight) < 0.0F ? spared : decayed;
}

/// With no modifier active, this is rules::new_weight.
template <class V>
SCHUSS_INLINE V new_weight(u32 active, rules::Element<V> e, Factors factors) {
  e = rescaled(active, e, factors);
  return unless_spared(active, e, rules::new_weight(e), e.weight - e.change);
}

/// The old weight less the new one, formed without the rounding of either.
template <class V>
SCHUSS_INLINE V update(u32 active, rules::Element<V> e, Factors factors) {
  e = rescaled(active, e, factors);
  return unless_spared(active, e, (1 - e.keep) * e.weight + e.change, e.change);
}

/// One step of the average of the weights.
struct Averaging {
  float take;
  bool starts;  ///< From the weight before this step.

  template <class V>
  SCHUSS_INLINE V operator()(V average, V old_weight, V weight) const {
    if (starts) average = old_weight;
    return average + take * (weight - average);
  }
};

}  // namespace schuss::modifiers
