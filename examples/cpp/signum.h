/// A rule outside the engine's tree. CMakeLists.txt adds it to the program, which can then name it.
#pragma once

#include "rules/rule.h"

namespace example {

using namespace schuss::rules;

/// Signum (Bernstein et al., arXiv:1802.04434).
///
///   m <- momentum m + (1 - momentum) g        p <- p (1 - lr weight_decay) - lr sign(m)
struct Signum : Rule {
  static constexpr const char* kName = "signum";
  static constexpr Field kFields[] = {{"momentum_buffer", Field::kSigned}};

  struct Options {
    double momentum = 0.9;

    void describe(auto& option) { option.number("momentum", momentum, Bound::kBelowOne); }
  };

  static bool decays_by_keep(const Options& /*o*/) { return true; }

  struct Coefficients {
    Average momentum;
    float lr, decay;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {Average::of(o.momentum), float(step.lr), decay_factor(step)};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      e.state[0] = c.momentum(e.state[0], e.grad);
      e.keep = c.decay;
      e.change = c.lr * schuss::lane::sign(e.state[0]);
    }
  };

  using Passes = schuss::TypeList<Update>;
};

}  // namespace example
