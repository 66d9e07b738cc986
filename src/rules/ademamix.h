#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// AdEMAMix (Pagliardini et al., arXiv:2409.03137), as bitsandbytes has it. m and v are Adam's moments.
///
///   slow <- b slow + (1 - b) g
///   p <- p (1 - lr weight_decay) - lr (m / c1 + a slow) / (sqrt(v / c2) + eps)
///
/// a rises linearly to alpha in t_alpha steps. In t_beta3 steps b goes from b1 to b3, linearly in 1 / ln(b).
struct AdEmaMix : Rule {
  static constexpr const char* kName = "ademamix";
  static constexpr double kWeightDecay = 0.01;
  static constexpr Field kFields[] = {
      {"exp_avg", Field::kSigned}, {"exp_avg_sq", Field::kNonNegative}, {"exp_avg_slow", Field::kSigned}};

  struct Options {
    double betas[3] = {0.9, 0.999, 0.9999};
    double alpha = 5, t_alpha = kUnset, t_beta3 = kUnset, eps = 1e-8;

    void describe(auto& option) {
      option.numbers("betas", betas, Bound::kBelowOne);
      option.number("alpha", alpha, Bound::kNonNegative);
      option.optional("t_alpha", t_alpha, Bound::kNonNegative);
      option.optional("t_beta3", t_beta3, Bound::kNonNegative);
      option.number("eps", eps, Bound::kNonNegative);
    }
  };

  static const char* conflict(const Options& o) {
    const bool bad = o.t_beta3 > 0 && (o.betas[0] == 0 || o.betas[2] == 0);
    return bad ? "'t_beta3' ramps from the first of 'betas' to the third, so neither can be 0. Leave it out."
               : nullptr;
  }

  static bool decays_by_keep(const Options& /*o*/) { return true; }

  struct Coefficients {
    Average first, second, slow;
    float decay, fast_rate, slow_rate, eps;
  };

  SCHUSS_INLINE static double slow_beta(const Options& o, double t) {
    if (t >= o.t_beta3) return o.betas[2];
    const double done = t / o.t_beta3;
    return lesser(exp(1 / ((1 - done) / log(o.betas[0]) + done / log(o.betas[2]))), o.betas[2]);
  }

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const auto t = double(step.count);
    const double alpha = t < o.t_alpha ? o.alpha * t / o.t_alpha : o.alpha;
    const double root_c2 = sqrt(bias_correction(o.betas[1], step.count));
    return {.first = Average::of(o.betas[0]),
            .second = Average::of(o.betas[1]),
            .slow = Average::of(slow_beta(o, t)),
            .decay = decay_factor(step),
            .fast_rate = float(step.lr * root_c2 / bias_correction(o.betas[0], step.count)),
            .slow_rate = float(step.lr * root_c2 * alpha),
            .eps = float(o.eps * root_c2)};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0 | kField1 | kField2};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V &m = e.state[0], &v = e.state[1], &slow = e.state[2];
      m = c.first(m, e.grad);
      v = c.second(v, e.grad * e.grad);
      slow = c.slow(slow, e.grad);
      e.keep = c.decay;
      e.change = (c.fast_rate * m + c.slow_rate * slow) / (lane::sqrt(v) + c.eps);
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
