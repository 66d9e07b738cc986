#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Adamax (Kingma and Ba, arXiv:1412.6980), as torch.optim.Adamax has it.
///
///   g <- g + weight_decay p        m <- b1 m + (1 - b1) g        w <- max(b2 w, |g| + eps)
///   p <- p - (lr / c1) m / w
struct Adamax : Rule {
  static constexpr const char* kName = "adamax";
  static constexpr double kLr = 2e-3;
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned}, {"exp_inf", Field::kNonNegative}};

  struct Options {
    double betas[2] = {0.9, 0.999};
    double eps = 1e-8;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.number("eps", eps, Bound::kNonNegative);
    }
  };

  struct Coefficients {
    Average first;
    float beta2, l2, rate, eps;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {.first = Average::of(o.betas[0]),
            .beta2 = float(o.betas[1]),
            .l2 = float(step.weight_decay),
            .rate = float(step.lr / bias_correction(o.betas[0], step.count)),
            .eps = float(o.eps)};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0 | kField1};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V &m = e.state[0], &largest = e.state[1];
      const V g = grad_with_l2(e, c.l2);
      m = c.first(m, g);
      largest = lane::max(c.beta2 * largest, lane::abs(g) + c.eps);
      e.change = c.rate * m / largest;
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
