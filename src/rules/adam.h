#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Adam (Kingma and Ba, arXiv:1412.6980) and AdamW (Loshchilov and Hutter, arXiv:1711.05101).
///
///   p <- p (1 - lr weight_decay) if decoupled, else g <- g + weight_decay p
///   m <- b1 m + (1 - b1) g        v <- b2 v + (1 - b2) g^2
///   p <- p - lr (m / c1) / (sqrt(v / c2) + eps)        c = 1 - b^t
///
/// AMSGrad puts the largest v so far in v's place. `eps_before_correction` adds eps to sqrt(v) instead, as
/// the Cerebras optimizers do, so that it weighs more in early steps. `decay_after_update` decays the updated
/// weight, as GaLore does.
struct Adam : Rule {
  static constexpr const char* kName = "adam";
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned},
                                      {"exp_avg_sq", Field::kNonNegative},
                                      {"max_exp_avg_sq", Field::kNonNegative}};

  struct Options {
    double betas[2] = {0.9, 0.999};
    double eps = 1e-8;
    bool amsgrad = false, decoupled_weight_decay = false;
    bool bias_correction = true, eps_before_correction = false, decay_after_update = false;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.number("eps", eps, Bound::kNonNegative);
      option.flag("amsgrad", amsgrad);
      option.flag("decoupled_weight_decay", decoupled_weight_decay);
      option.flag("bias_correction", bias_correction);
      option.flag("eps_before_correction", eps_before_correction);
      option.flag("decay_after_update", decay_after_update);
    }
  };

  static const char* conflict(const Options& o) {
    const bool idle = o.decay_after_update && !o.decoupled_weight_decay;
    return idle ? "'decay_after_update' moves the decoupled decay. Set 'decoupled_weight_decay' as well."
                : nullptr;
  }

  static bool decays_by_keep(const Options& o) { return o.decoupled_weight_decay; }
  static u32 unused(const Options& o, bool /*factored*/) { return o.amsgrad ? 0 : kField2; }

  struct Coefficients {
    Average first, second;
    float decay, l2, rate, eps;
    bool amsgrad;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const double c1 = o.bias_correction ? bias_correction(o.betas[0], step.count) : 1;
    const double root_c2 = o.bias_correction ? sqrt(bias_correction(o.betas[1], step.count)) : 1;
    return {.first = Average::of(o.betas[0]),
            .second = Average::of(o.betas[1]),
            .decay = o.decoupled_weight_decay ? decay_factor(step) : 1.0F,
            .l2 = o.decoupled_weight_decay ? 0.0F : float(step.weight_decay),
            .rate = float(step.lr * root_c2 / c1 * (o.decay_after_update ? decay_factor(step) : 1)),
            .eps = float(o.eps_before_correction ? o.eps : o.eps * root_c2),
            .amsgrad = o.amsgrad};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0 | kField1 | kField2};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V &m = e.state[0], &v = e.state[1], &largest_v = e.state[2];
      const V g = grad_with_l2(e, c.l2);
      m = c.first(m, g);
      v = c.second(v, g * g);
      if (c.amsgrad) largest_v = lane::max(largest_v, v);
      e.keep = c.decay;
      e.change = c.rate * m / (lane::sqrt(c.amsgrad ? largest_v : v) + c.eps);
    }
  };

  using Passes = TypeList<Update>;
};

/// Adam's update as a pass of its own, for a rule whose rate depends on the sums of the pass that has stored
/// m and v.
struct UpdateFromMoments {
  static constexpr Access kAccess = {.grad = false, .reads = kField0 | kField1, .writes = kWeight};

  template <class V, class Coefficients>
  SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
    e.keep = c.decay;
    e.change = c.rate * e.state[0] / (lane::sqrt(e.state[1]) + c.eps);
  }
};

}  // namespace schuss::rules
