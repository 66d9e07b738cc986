#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Rprop (Riedmiller and Braun, 1993), as torch.optim.Rprop has it, and with L2 decay, which that lacks.
///
///   g <- g + weight_decay p
///   s <- s etas[1] where g prev > 0, s etas[0] where g prev < 0; it starts at lr and stays within step_sizes
///   prev <- 0 where g prev < 0, else g        p <- p - s sign(prev)
struct Rprop : Rule {
  static constexpr const char* kName = "rprop";
  static constexpr double kLr = 0.01;
  static constexpr Field kFields[] = {{"prev", Field::kSigned}, {"step_size", Field::kNonNegative}};

  struct Options {
    double etas[2] = {0.5, 1.2}, step_sizes[2] = {1e-6, 50};

    void describe(auto& option) {
      option.pair("etas", etas, Bound::kPositive);
      option.pair("step_sizes", step_sizes, Bound::kNonNegative);
    }
  };

  static const char* conflict(const Options& o) {
    if (o.etas[0] >= 1 || o.etas[1] <= 1)
      return "'etas' must be a factor below 1 and one above 1, as in (0.5, 1.2).";
    return o.step_sizes[0] > o.step_sizes[1] ? "'step_sizes' starts with the larger limit. Swap them."
                                             : nullptr;
  }

  struct Coefficients {
    float l2, initial, shrink, grow, least, most;
    bool first;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {.l2 = float(step.weight_decay),
            .initial = float(step.lr),
            .shrink = float(o.etas[0]),
            .grow = float(o.etas[1]),
            .least = float(o.step_sizes[0]),
            .most = float(o.step_sizes[1]),
            .first = step.count == 1};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0 | kField1};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V &previous = e.state[0], &size = e.state[1];
      const V g = grad_with_l2(e, c.l2);
      const V agreement = g * previous;
      if (c.first) size = lane::splat<V>(c.initial);
      size = agreement > 0.0F ? c.grow * size : size;
      size = agreement < 0.0F ? c.shrink * size : size;
      size = lane::min(lane::splat<V>(c.most), lane::max(lane::splat<V>(c.least), size));
      previous = agreement < 0.0F ? V{} : g;
      e.change = size * lane::sign(previous);
    }
  };

  using Passes = TypeList<Update>;
};

}  // namespace schuss::rules
