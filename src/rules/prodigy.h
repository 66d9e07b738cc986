#pragma once

#include "rules/adam.h"

namespace schuss::rules {

/// Prodigy (Mishchenko and Defazio, arXiv:2306.06101), as the package prodigyopt has it. It estimates the
/// distance d from the first weights p0 to the solution, one number for all tensors, and steps by D = d lr.
///
///   m <- b1 m + (1 - b1) d g        v <- b2 v + (1 - b2) d^2 g^2        s <- b3 s + (d / d0) D g
///   numerator <- b3 numerator + (d / d0) D sum(g (p0 - p))        estimate = d_coef numerator / sum(|s|)
///   d <- the largest estimate so far, but at most d growth_rate once it has left d0
///   p <- p (1 - D weight_decay) - D m / (sqrt(v) + d eps), with the old d in D
struct Prodigy : Rule {
  static constexpr const char* kName = "prodigy";
  static constexpr double kLr = 1;
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned},
                                      {"exp_avg_sq", Field::kNonNegative},
                                      {"s", Field::kSigned},
                                      {"p0", Field::kWeightLike}};
  static constexpr const char* kCounters[kMaxCounters] = {"d", "d_max", "d_numerator", "k"};
  enum Counter : u8 { kD, kLargestD, kNumerator, kCount };
  static constexpr bool kGlobalSums = true;
  static constexpr bool kTracksWeight = true;

  struct Options {
    double betas[2] = {0.9, 0.999};
    double beta3 = kUnset, eps = 1e-8, d0 = 1e-6, d_coef = 1, growth_rate = kHuge;
    i64 slice_p = 1;
    bool decouple = true, use_bias_correction = false, safeguard_warmup = false;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.optional("beta3", beta3, Bound::kUpToOne);
      option.number("eps", eps, Bound::kPositive);
      option.flag("decouple", decouple);
      option.flag("use_bias_correction", use_bias_correction);
      option.flag("safeguard_warmup", safeguard_warmup);
      option.number("d0", d0, Bound::kPositive);
      option.number("d_coef", d_coef, Bound::kPositive);
      option.limit("growth_rate", growth_rate);
      option.count("slice_p", slice_p);
    }
  };

  static const char* conflict(const Options& o) {
    return o.slice_p != 1 ? "'slice_p' is not supported, as all state has a value for each element. Leave it "
                            "at 1, and save memory with 'state_dtype'."
                          : nullptr;
  }

  SCHUSS_INLINE static double beta3(const Options& o) {
    return o.beta3 == kUnset ? sqrt(o.betas[1]) : o.beta3;
  }

  SCHUSS_INLINE static void advance(const Options& o, double /*lr*/, double* counters) {
    if (counters[kD] == 0) counters[kD] = counters[kLargestD] = o.d0;
  }

  struct Coefficients {
    Average first, second, third;
    float l2, in_numerator, in_denominator, decay, rate, eps, old_d;
    bool starts;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const bool starts = step.count == 1;
    if (step.lr <= 0)
      return {.first = {1, 0}, .second = {1, 0}, .third = {1, 0}, .decay = 1, .starts = starts};
    const double d = step.counters[kD];
    const i64 t = i64(step.counters[kCount]) + 1;
    const double correction = sqrt(bias_correction(o.betas[1], t)) / bias_correction(o.betas[0], t);
    const double rate = d * step.lr * (o.use_bias_correction ? correction : 1);
    return {.first = {float(o.betas[0]), float((1 - o.betas[0]) * d)},
            .second = {float(o.betas[1]), float((1 - o.betas[1]) * d * d)},
            .third = {float(beta3(o)), float(d / o.d0 * (o.safeguard_warmup ? d : rate))},
            .l2 = o.decouple ? 0.0F : float(step.weight_decay),
            .in_numerator = float(d / o.d0 * rate),
            .in_denominator = 1,
            .decay = o.decouple ? float(1 - rate * step.weight_decay) : 1.0F,
            .rate = float(rate),
            .old_d = float(d),
            .starts = starts};
  }

  struct Moments {
    static constexpr Access kAccess = {
        .reads = kWeight, .writes = kField0 | kField1 | kField2 | kField3, .sums = 2};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      auto& [m, v, s, p0] = e.state;
      if (c.starts) p0 = e.weight;
      const V g = grad_with_l2(e, c.l2);
      m = c.first(m, g);
      v = c.second(v, g * g);
      s = c.third(s, g);
      e.sum[0] = c.in_numerator * g * (p0 - e.weight);
      e.sum[1] = c.in_denominator * lane::abs(s);
    }
  };

  SCHUSS_INLINE static void advance_by_sums(const Options& o, const double* sums, double* counters) {
    // A run that has diverged still has to save counters that load.
    if (sums[1] == 0 || !is_finite(sums[0] + sums[1])) return;
    counters[kCount] += 1;
    counters[kNumerator] = beta3(o) * counters[kNumerator] + sums[0];
    const double estimate = o.d_coef * counters[kNumerator] / sums[1];
    const double d = counters[kD] == o.d0 ? greater(o.d0, estimate) : counters[kD];
    counters[kLargestD] = greater(counters[kLargestD], estimate);
    counters[kD] = lesser(counters[kLargestD], d * o.growth_rate);
  }

  SCHUSS_INLINE static void settle(Coefficients& c, const Options& o, const Step& step, int /*pass*/,
                                   const double* sums) {
    const double d = step.counters[kD];
    c.eps = float(d * o.eps);
    // Without momentum the reference takes d g for m, with the new d.
    if (o.betas[0] == 0 && c.old_d > 0) c.rate = float(c.rate * d / c.old_d);
    if (sums[1] != 0) return;
    c.decay = 1;
    c.rate = 0;
  }

  using Passes = TypeList<Moments, UpdateFromMoments>;
};

}  // namespace schuss::rules
