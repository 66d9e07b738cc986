#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Adagrad (Duchi et al., 2011), as torch.optim.Adagrad has it.
///
///   g <- g + weight_decay p        s <- s + g^2, from initial_accumulator_value
///   p <- p - lr / (1 + (t - 1) lr_decay) g / (sqrt(s) + eps)
struct Adagrad : Rule {
  static constexpr const char* kName = "adagrad";
  static constexpr double kLr = 0.01;
  static constexpr Field kFields[] = {{"sum", Field::kNonNegative}};

  struct Options {
    double lr_decay = 0, initial_accumulator_value = 0, eps = 1e-10;

    void describe(auto& option) {
      option.number("lr_decay", lr_decay, Bound::kNonNegative);
      option.number("initial_accumulator_value", initial_accumulator_value, Bound::kNonNegative);
      option.number("eps", eps, Bound::kNonNegative);
    }
  };

  struct Coefficients {
    float l2, rate, eps, initial;
    bool first;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {.l2 = float(step.weight_decay),
            .rate = float(step.lr / (1 + double(step.count - 1) * o.lr_decay)),
            .eps = float(o.eps),
            .initial = float(o.initial_accumulator_value),
            .first = step.count == 1};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V& sum = e.state[0];
      const V g = grad_with_l2(e, c.l2);
      sum = (c.first ? lane::splat<V>(c.initial) : sum) + g * g;
      e.change = c.rate * g / (lane::sqrt(sum) + c.eps);
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
