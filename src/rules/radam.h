#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// How far RAdam trusts the second moment after t steps.
struct Rectification {
  double top, rho;  ///< The length of the average in the limit, and at this step.

  SCHUSS_INLINE static Rectification at(double beta2, i64 t) {
    const double top = 2 / (1 - beta2) - 1;
    return {top, top - 2 * double(t) * pow(beta2, double(t)) / bias_correction(beta2, t)};
  }

  /// The factor on the learning rate. It needs a rho above 4.
  [[nodiscard]] SCHUSS_INLINE double factor() const {
    return sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho));
  }
};

/// RAdam (Liu et al., arXiv:1908.03265), as torch.optim.RAdam has it. The decay and the moments m and v are
/// Adam's.
///
///   p <- p - lr (m / c1) factor sqrt(c2) / (sqrt(v) + eps) if rho > 5, else p - lr m / c1
struct RAdam : Rule {
  static constexpr const char* kName = "radam";
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned}, {"exp_avg_sq", Field::kNonNegative}};

  struct Options {
    double betas[2] = {0.9, 0.999};
    double eps = 1e-8;
    bool decoupled_weight_decay = false;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.number("eps", eps, Bound::kNonNegative);
      option.flag("decoupled_weight_decay", decoupled_weight_decay);
    }
  };

  static bool decays_by_keep(const Options& o) { return o.decoupled_weight_decay; }

  struct Coefficients {
    Average first, second;
    float decay, l2, rate, eps;
    bool adaptive;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const Rectification rectification = Rectification::at(o.betas[1], step.count);
    const bool adaptive = rectification.rho > 5;
    const double factor =
        adaptive ? rectification.factor() * sqrt(bias_correction(o.betas[1], step.count)) : 1;
    return {.first = Average::of(o.betas[0]),
            .second = Average::of(o.betas[1]),
            .decay = o.decoupled_weight_decay ? decay_factor(step) : 1.0F,
            .l2 = o.decoupled_weight_decay ? 0.0F : float(step.weight_decay),
            .rate = float(step.lr * factor / bias_correction(o.betas[0], step.count)),
            .eps = float(o.eps),
            .adaptive = adaptive};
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
      e.change = c.adaptive ? c.rate * m / (lane::sqrt(v) + c.eps) : c.rate * m;
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
