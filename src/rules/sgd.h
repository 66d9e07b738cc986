#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Stochastic gradient descent with momentum, as torch.optim.SGD has it.
///
///   d = g + weight_decay p
///   b <- d on the first step, then momentum b + (1 - dampening) d
///   p <- p - lr (d + momentum b) with Nesterov, else p - lr b
struct Sgd : Rule {
  static constexpr const char* kName = "sgd";
  static constexpr Field kFields[] = {{"momentum_buffer", Field::kSigned}};

  struct Options {
    double momentum = 0, dampening = 0;
    bool nesterov = false;

    void describe(auto& option) {
      option.number("momentum", momentum, Bound::kNonNegative);
      option.number("dampening", dampening, Bound::kUpToOne);
      option.flag("nesterov", nesterov);
    }
  };

  static const char* conflict(const Options& o) {
    const bool bad = o.nesterov && (o.momentum == 0 || o.dampening != 0);
    return bad ? "Nesterov momentum requires a momentum and zero dampening. Set 'momentum' above 0 and "
                 "'dampening' to 0, or turn 'nesterov' off."
               : nullptr;
  }

  static u32 unused(const Options& o, bool /*factored*/) { return o.momentum == 0 ? kField0 : 0; }

  struct Coefficients {
    float lr, l2, momentum, take;
    bool nesterov;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {.lr = float(step.lr),
            .l2 = float(step.weight_decay),
            .momentum = float(o.momentum),
            .take = step.count == 1 ? 1.0F : float(1 - o.dampening),
            .nesterov = o.nesterov};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V direction = grad_with_l2(e, c.l2);
      if (c.momentum != 0) {
        V& buffer = e.state[0];
        buffer = c.momentum * buffer + c.take * direction;
        direction = c.nesterov ? direction + c.momentum * buffer : buffer;
      }
      e.change = c.lr * direction;
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
