#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// RMSprop (Tieleman and Hinton, 2012; centered as in Graves, arXiv:1308.0850), as torch.optim.RMSprop has
/// it.
///
///   g <- g + weight_decay p
///   v <- alpha v + (1 - alpha) g^2        a <- alpha a + (1 - alpha) g if centered, else 0
///   b <- momentum b + g / (sqrt(v - a^2) + eps)        p <- p - lr b
struct RmsProp : Rule {
  static constexpr const char* kName = "rmsprop";
  static constexpr double kLr = 0.01;
  static constexpr Field kFields[] = {
      {"square_avg", Field::kNonNegative}, {"momentum_buffer", Field::kSigned}, {"grad_avg", Field::kSigned}};

  struct Options {
    double alpha = 0.99, eps = 1e-8, momentum = 0;
    bool centered = false;

    void describe(auto& option) {
      option.number("alpha", alpha, Bound::kUpToOne);
      option.number("eps", eps, Bound::kNonNegative);
      option.number("momentum", momentum, Bound::kNonNegative);
      option.flag("centered", centered);
    }
  };

  static u32 unused(const Options& o, bool /*factored*/) {
    return (o.momentum == 0 ? kField1 : 0) | (o.centered ? 0 : kField2);
  }

  struct Coefficients {
    Average average;
    float l2, lr, eps, momentum;
    bool centered;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {.average = Average::of(o.alpha),
            .l2 = float(step.weight_decay),
            .lr = float(step.lr),
            .eps = float(o.eps),
            .momentum = float(o.momentum),
            .centered = o.centered};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0 | kField1 | kField2};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V &v = e.state[0], &buffer = e.state[1], &mean = e.state[2];
      const V g = grad_with_l2(e, c.l2);
      // Rounding, above all to 8 or 16 bits, can leave a stored v below a^2. This step's variance would then
      // vanish in that deficit, and the step would be g / eps.
      if (c.centered) v = lane::max(mean * mean, v);
      v = c.average(v, g * g);
      if (c.centered) mean = c.average(mean, g);
      V direction = g / (lane::sqrt(c.centered ? lane::max(V{}, v - mean * mean) : v) + c.eps);
      if (c.momentum != 0) direction = buffer = c.momentum * buffer + direction;
      e.change = c.lr * direction;
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
