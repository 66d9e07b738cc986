#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Sophia with the Gauss-Newton-Bartlett estimate of the Hessian (Liu et al., arXiv:2305.14342).
///
///   update_hessian:  h <- b2 h + (1 - b2) g^2
///   step:            m <- b1 m + (1 - b1) g
///                    p <- p (1 - lr weight_decay) - lr clamp(m / (rho bs h + 1e-15), -1, 1)
///
/// bs is the number of tokens in the batch that the Hessian's gradient was averaged over.
struct SophiaG : Rule {
  static constexpr const char* kName = "sophiag";
  static constexpr double kLr = 1e-4;
  static constexpr double kWeightDecay = 0.1;
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned}, {"hessian", Field::kNonNegative}};

  struct Options {
    double betas[2] = {0.965, 0.99};
    double rho = 0.04, bs = 5120;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.number("rho", rho, Bound::kNonNegative);
      option.number("bs", bs, Bound::kPositive);
    }
  };

  static bool decays_by_keep(const Options& /*o*/) { return true; }

  struct Coefficients {
    Average momentum, hessian;
    float decay, lr, curvature;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {Average::of(o.betas[0]), Average::of(o.betas[1]), decay_factor(step), float(step.lr),
            float(o.rho * o.bs)};
  }

  struct Update {
    static constexpr Access kAccess = {.reads = kField1, .writes = kWeight | kField0};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V& m = e.state[0];
      m = c.momentum(m, e.grad);
      e.keep = c.decay;
      e.change = c.lr * lane::clamp(m / (c.curvature * e.state[1] + 1e-15F), 1.0F);
    }
  };

  struct UpdateHessian {
    static constexpr Access kAccess = {.operation = "update_hessian", .writes = kField1};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      e.state[1] = c.hessian(e.state[1], e.grad * e.grad);
    }
  };

  using Passes = TypeList<Update, UpdateHessian>;
};

}  // namespace schuss::rules
