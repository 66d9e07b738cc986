#pragma once

#include "rules/adam.h"

namespace schuss::rules {

/// StableAdamW (Wortsman et al., arXiv:2304.13013), as torch-optimi has it.
///
///   rate = lr / max(1, sqrt(mean(g^2 / max(V, eps^2))))
///   p <- p (1 - rate weight_decay) - rate M / (sqrt(V) + eps)
///
/// M and V are Adam's moments with their bias corrected, and are stored that way. `decouple_lr` divides the
/// decay by max_lr.
struct StableAdamW : Rule {
  static constexpr const char* kName = "stableadamw";
  static constexpr double kWeightDecay = 0.01;
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned}, {"exp_avg_sq", Field::kNonNegative}};

  struct Options {
    double betas[2] = {0.9, 0.99};
    double eps = 1e-6, max_lr = kUnset;
    bool decouple_lr = false;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.number("eps", eps, Bound::kNonNegative);
      option.flag("decouple_lr", decouple_lr);
      option.optional("max_lr", max_lr, Bound::kPositive);
    }
  };

  static const char* conflict(const Options& o) {
    const bool lacking = o.decouple_lr && o.max_lr == kUnset;
    return lacking ? "'decouple_lr' divides the decay by 'max_lr'. Set that to the peak learning rate."
                   : nullptr;
  }

  static bool decays_by_keep(const Options& /*o*/) { return true; }

  struct Coefficients {
    Average first, second;
    float eps, eps_squared, decay, rate;
  };

  /// Takes the corrected average of step t - 1 to that of step t.
  SCHUSS_INLINE static Average corrected(double beta, i64 t) {
    return Average::of(1 - (1 - beta) / bias_correction(beta, t));
  }

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    return {.first = corrected(o.betas[0], step.count),
            .second = corrected(o.betas[1], step.count),
            .eps = float(o.eps),
            .eps_squared = float(greater(o.eps * o.eps, 0x1p-126))};
  }

  struct Moments {
    static constexpr Access kAccess = {.writes = kField0 | kField1, .sums = 1};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      const V square = e.grad * e.grad;
      e.state[0] = c.first(e.state[0], e.grad);
      e.state[1] = c.second(e.state[1], square);
      e.sum[0] = square / lane::max(lane::splat<V>(c.eps_squared), e.state[1]);
    }
  };

  SCHUSS_INLINE static void settle(Coefficients& c, const Options& o, const Step& step, int /*pass*/,
                                   const double* sums) {
    const double rate = step.lr / greater(1.0, sqrt(sums[0] / step.elements));
    c.rate = float(rate);
    c.decay = float(1 - (o.decouple_lr ? rate / o.max_lr : rate) * step.weight_decay);
  }

  using Passes = TypeList<Moments, UpdateFromMoments>;
};

}  // namespace schuss::rules
