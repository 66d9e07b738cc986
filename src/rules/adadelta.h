#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Adadelta (Zeiler, arXiv:1212.5701), as torch.optim.Adadelta has it.
///
///   g <- g + weight_decay p        v <- rho v + (1 - rho) g^2        h = g sqrt((a + eps) / (v + eps))
///   a <- rho a + (1 - rho) h^2        p <- p - lr h
struct Adadelta : Rule {
  static constexpr const char* kName = "adadelta";
  static constexpr double kLr = 1;
  static constexpr Field kFields[] = {{"square_avg", Field::kNonNegative},
                                      {"acc_delta", Field::kNonNegative}};

  struct Options {
    double rho = 0.9, eps = 1e-6;

    void describe(auto& option) {
      option.number("rho", rho, Bound::kUpToOne);
      option.number("eps", eps, Bound::kNonNegative);
    }
  };

  struct Coefficients {
    Average average;
    float l2, lr, eps;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {Average::of(o.rho), float(step.weight_decay), float(step.lr), float(o.eps)};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0 | kField1};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V &v = e.state[0], &a = e.state[1];
      const V g = grad_with_l2(e, c.l2);
      v = c.average(v, g * g);
      const V delta = g * lane::sqrt((a + c.eps) / (v + c.eps));
      a = c.average(a, delta * delta);
      e.change = c.lr * delta;
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
