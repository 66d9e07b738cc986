#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// NAdam (Dozat, 2016), as torch.optim.NAdam has it. The decay and the moments m and v are Adam's.
///
///   mu(t) = b1 (1 - 0.96^(t momentum_decay) / 2)        P <- P mu(t), from 1
///   p <- p - lr ((1 - mu(t)) g / (1 - P) + mu(t + 1) m / (1 - P mu(t + 1))) / (sqrt(v / c2) + eps)
struct NAdam : Rule {
  static constexpr const char* kName = "nadam";
  static constexpr double kLr = 2e-3;
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned}, {"exp_avg_sq", Field::kNonNegative}};
  static constexpr const char* kScalars[kMaxScalars] = {"mu_product"};

  struct Options {
    double betas[2] = {0.9, 0.999};
    double eps = 1e-8, momentum_decay = 4e-3;
    bool decoupled_weight_decay = false;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.number("eps", eps, Bound::kNonNegative);
      option.number("momentum_decay", momentum_decay, Bound::kNonNegative);
      option.flag("decoupled_weight_decay", decoupled_weight_decay);
    }
  };

  static bool decays_by_keep(const Options& o) { return o.decoupled_weight_decay; }

  struct Coefficients {
    Average first, second;
    float decay, l2, grad_rate, momentum_rate, eps;
  };

  SCHUSS_INLINE static double mu(const Options& o, i64 t) {
    return o.betas[0] * (1 - 0.5 * pow(0.96, double(t) * o.momentum_decay));
  }

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const double now = mu(o, step.count);
    const double next = mu(o, step.count + 1);
    const double product = step.count == 1 ? now : *step.scalars[0] * now;
    *step.scalars[0] = float(product);
    const double root_c2 = sqrt(bias_correction(o.betas[1], step.count));
    return {.first = Average::of(o.betas[0]),
            .second = Average::of(o.betas[1]),
            .decay = o.decoupled_weight_decay ? decay_factor(step) : 1.0F,
            .l2 = o.decoupled_weight_decay ? 0.0F : float(step.weight_decay),
            .grad_rate = float(step.lr * root_c2 * (1 - now) / (1 - product)),
            .momentum_rate = float(step.lr * root_c2 * next / (1 - product * next)),
            .eps = float(o.eps * root_c2)};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0 | kField1};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V &m = e.state[0], &v = e.state[1];
      const V g = grad_with_l2(e, c.l2);
      m = c.first(m, g);
      v = c.second(v, g * g);
      e.keep = c.decay;
      e.change = (c.grad_rate * g + c.momentum_rate * m) / (lane::sqrt(v) + c.eps);
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
