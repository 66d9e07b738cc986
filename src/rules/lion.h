#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Lion (Chen et al., arXiv:2302.06675), as OLMo's LionW has it.
///
///   u = b1 m + (1 - b1) g
///   p <- p (1 - lr weight_decay) - lr sign(u)
///   m <- b2 m + (1 - b2) g
///
/// Its metric is the cosine between u and sign(u).
struct Lion : Rule {
  static constexpr const char* kName = "lion";
  static constexpr double kLr = 1e-4;
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned}};
  static constexpr const char* kMetric = "update_cos_sim";

  struct Options {
    double betas[2] = {0.9, 0.99};

    void describe(auto& option) { option.pair("betas", betas, Bound::kUpToOne); }
  };

  static bool decays_by_keep(const Options& /*o*/) { return true; }

  struct Coefficients {
    Average update, momentum;
    float decay, lr;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {Average::of(o.betas[0]), Average::of(o.betas[1]), decay_factor(step), float(step.lr)};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0, .sums = 3};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V& m = e.state[0];
      const V u = c.update(m, e.grad);
      const V sign = lane::sign(u);
      e.keep = c.decay;
      e.change = c.lr * sign;
      m = c.momentum(m, e.grad);
      e.sum[0] = u * sign;
      e.sum[1] = u * u;
      e.sum[2] = sign * sign;
    }
  };

  static double metric(const double* sums) { return sums[0] / greater(sqrt(sums[1] * sums[2]), 1e-8); }

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
