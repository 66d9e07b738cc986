#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Averaged SGD (Polyak and Juditsky, 1992), as torch.optim.ASGD has it.
///
///   p <- p (1 - lambd eta) - eta (g + weight_decay p)        ax <- ax + mu (p - ax)
///   eta <- lr / (1 + lambd lr t)^alpha, from lr        mu <- 1 / max(1, t - t0), from 1
///
/// A step uses the eta and mu that the one before it has left.
struct Asgd : Rule {
  static constexpr const char* kName = "asgd";
  static constexpr double kLr = 0.01;
  static constexpr Field kFields[] = {{"ax", Field::kWeightLike}};
  static constexpr const char* kScalars[kMaxScalars] = {"eta", "mu"};
  static constexpr bool kTracksWeight = true;

  struct Options {
    double lambd = 1e-4, alpha = 0.75, t0 = 1e6;

    void describe(auto& option) {
      option.number("lambd", lambd, Bound::kNonNegative);
      option.number("alpha", alpha, Bound::kNonNegative);
      option.number("t0", t0, Bound::kAny);
    }
  };

  struct Coefficients {
    float decay, l2, eta, mu, averages;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const float eta = step.count == 1 ? float(step.lr) : *step.scalars[0];
    const float mu = step.count == 1 ? 1.0F : *step.scalars[1];
    const auto t = double(step.count);
    *step.scalars[0] = float(step.lr / pow(1 + o.lambd * step.lr * t, o.alpha));
    *step.scalars[1] = float(1 / greater(1.0, t - o.t0));
    return {float(1 - o.lambd * eta), float(step.weight_decay), eta, mu, mu == 1 ? 0.0F : 1.0F};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      e.keep = c.decay;
      e.change = c.eta * grad_with_l2(e, c.l2);
      // Until the averaging starts, this copies the weight exactly. A branch that only stores would be
      // slower.
      const V average = c.averages * e.state[0];
      e.state[0] = average + c.mu * (new_weight(e) - average);
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
