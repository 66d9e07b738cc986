#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// LAMB (You et al., arXiv:1904.00962). The defaults are those of apex's FusedLAMB.
///
///   m <- b1 m + (1 - b1) g        v <- b2 v + (1 - b2) g^2
///   u = (m / c1) / (sqrt(v / c2) + eps) + weight_decay p
///   p <- p - lr (|p| / |u|) u
///
/// The ratio of norms is 1 if either is zero, and in groups without weight decay unless `use_nvlamb` is set.
/// `correction_outside` leaves c1 and c2 out of u and multiplies the rate by sqrt(c2) / c1, where the ratio
/// cannot cancel them; DeepSpeed does that.
struct Lamb : Rule {
  static constexpr const char* kName = "lamb";
  static constexpr double kWeightDecay = 0.01;
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned}, {"exp_avg_sq", Field::kNonNegative}};

  struct Options {
    double betas[2] = {0.9, 0.999};
    double eps = 1e-6, min_coeff = kUnset, max_coeff = kUnset;
    bool bias_correction = true, adam_w_mode = true, grad_averaging = true, use_nvlamb = false;
    bool eps_inside_sqrt = false, correction_outside = false;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.number("eps", eps, Bound::kNonNegative);
      option.flag("bias_correction", bias_correction);
      option.flag("adam_w_mode", adam_w_mode);
      option.flag("grad_averaging", grad_averaging);
      option.flag("use_nvlamb", use_nvlamb);
      option.optional("min_coeff", min_coeff, Bound::kNonNegative);
      option.optional("max_coeff", max_coeff, Bound::kPositive);
      option.flag("eps_inside_sqrt", eps_inside_sqrt);
      option.flag("correction_outside", correction_outside);
    }
  };

  static const char* conflict(const Options& o) {
    const bool crossed = o.max_coeff != kUnset && o.min_coeff > o.max_coeff;
    return crossed ? "'min_coeff' is above 'max_coeff'. Swap them." : nullptr;
  }

  struct Coefficients {
    Average first, second;
    float l2, decay, debias1, debias2, eps_inside, eps_outside, rate;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const double c1 = o.bias_correction ? bias_correction(o.betas[0], step.count) : 1;
    const double c2 = o.bias_correction ? bias_correction(o.betas[1], step.count) : 1;
    return {.first = {float(o.betas[0]), o.grad_averaging ? float(1 - o.betas[0]) : 1.0F},
            .second = Average::of(o.betas[1]),
            .l2 = o.adam_w_mode ? 0.0F : float(step.weight_decay),
            .decay = o.adam_w_mode ? float(step.weight_decay) : 0.0F,
            .debias1 = o.correction_outside ? 1.0F : float(1 / c1),
            .debias2 = o.correction_outside ? 1.0F : float(1 / c2),
            .eps_inside = o.eps_inside_sqrt ? float(o.eps) : 0.0F,
            .eps_outside = o.eps_inside_sqrt ? 0.0F : float(o.eps),
            .rate = float(o.correction_outside ? step.lr * sqrt(c2) / c1 : step.lr)};
  }

  /// Both passes form u from the moments, which spares a tensor to hold it in between.
  template <class V>
  SCHUSS_INLINE static V direction(const Element<V>& e, const Coefficients& c) {
    const V root = lane::sqrt(c.debias2 * e.state[1] + c.eps_inside) + c.eps_outside;
    return c.debias1 * e.state[0] / root + c.decay * e.weight;
  }

  struct Moments {
    static constexpr Access kAccess = {.reads = kWeight, .writes = kField0 | kField1, .sums = 2};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      const V g = e.grad + c.l2 * e.weight;
      e.state[0] = c.first(e.state[0], g);
      e.state[1] = c.second(e.state[1], g * g);
      const V u = direction(e, c);
      e.sum[0] = e.weight * e.weight;
      e.sum[1] = u * u;
    }
  };

  SCHUSS_INLINE static void settle(Coefficients& c, const Options& o, const Step& step, int /*pass*/,
                                   const double* sums) {
    if (sums[0] == 0 || sums[1] == 0 || (step.weight_decay == 0 && !o.use_nvlamb)) return;
    double ratio = greater(sqrt(sums[0] / sums[1]), o.min_coeff);
    if (o.max_coeff != kUnset) ratio = lesser(ratio, o.max_coeff);
    c.rate = float(c.rate * ratio);
  }

  struct Update {
    static constexpr Access kAccess = {.grad = false, .reads = kField0 | kField1, .writes = kWeight};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      e.change = c.rate * direction(e, c);
    }
  };

  using Passes = TypeList<Moments, Update>;
};

}  // namespace schuss::rules
