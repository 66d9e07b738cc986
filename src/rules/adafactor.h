#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Adafactor (Shazeer and Stern, arXiv:1804.04235), in the form that transformers has.
///
///   b2 = 1 - t^decay_rate        q = g^2 + eps1
///   matrices:  R <- b2 R + (1 - b2) rowmean(q), C likewise;   u = g / sqrt(R C / mean(R))
///   vectors:   v <- b2 v + (1 - b2) q;                        u = g / sqrt(v)
///   rate = lr, or min(0.01, 1 / sqrt(t)) if relative_step; times max(eps2, rms(p)) if scale_parameter
///   u <- rate u / max(1, rms(u) / clip_threshold), then averaged if there is a beta1
///   p <- p (1 - rate weight_decay) - u
///
/// In torch's form eps1 is a floor under mean(R) and under the root instead, `relative_step` caps lr at
/// 1 / sqrt(t), and the decay follows lr.
struct Adafactor : Rule {
  static constexpr const char* kName = "adafactor";
  static constexpr double kLr = kUnset;
  static constexpr Field kFields[] = {{"exp_avg", Field::kSigned}, {"exp_avg_sq", Field::kNonNegative}};
  static constexpr const char* kLines[2] = {"exp_avg_sq_row", "exp_avg_sq_col"};

  struct Options {
    double eps[2] = {1e-30, 1e-3};
    double clip_threshold = 1, decay_rate = -0.8, beta1 = kUnset;
    bool scale_parameter = true, relative_step = true, warmup_init = false, torch_form = false;

    void describe(auto& option) {
      option.pair("eps", eps, Bound::kNonNegative);
      option.number("clip_threshold", clip_threshold, Bound::kPositive);
      option.number("decay_rate", decay_rate, Bound::kNonPositive);
      option.optional("beta1", beta1, Bound::kBelowOne);
      option.flag("scale_parameter", scale_parameter);
      option.flag("relative_step", relative_step);
      option.flag("warmup_init", warmup_init);
      option.flag("torch_form", torch_form);
    }
  };

  static bool sets_rate(const Options& o) { return o.relative_step && !o.torch_form; }

  static const char* conflict(const Options& o) {
    const bool idle = o.warmup_init && !sets_rate(o);
    return idle ? "'warmup_init' shapes the relative step. Set 'relative_step', without 'torch_form'."
                : nullptr;
  }

  static u32 unused(const Options& o, bool factored) {
    return (o.scale_parameter ? 0 : kWeight) | (o.beta1 == kUnset ? kField0 : 0) | (factored ? kField1 : 0);
  }

  static bool decays_by_keep(const Options& /*o*/) { return true; }

  struct Coefficients {
    Average first, second;
    float eps, least_mean, largest_scale, rate, decay;
    bool factored, averaged;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const auto t = double(step.count);
    double rate = step.lr;
    if (o.relative_step) {
      // Where the rule sets the rate, step.lr is the schedule's factor alone.
      rate = o.torch_form ? lesser(rate, 1 / sqrt(t))
                          : rate * lesser(o.warmup_init ? 1e-6 * t : 0.01, 1 / sqrt(t));
    }
    return {.first = Average::of(o.beta1),
            .second = Average::of(1 - pow(t, o.decay_rate)),
            .eps = o.torch_form ? 0.0F : float(o.eps[0]),
            .least_mean = o.torch_form ? float(o.eps[0]) : 0.0F,
            .largest_scale = float(o.torch_form ? lesser(1 / o.eps[0], 3e38) : 3e38),
            .rate = float(rate),
            .factored = step.factored,
            .averaged = o.beta1 != kUnset};
  }

  struct Moments {
    static constexpr Access kAccess = {.reads = kWeight, .writes = kField1, .sums = 1, .line_sums = true};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      e.line = e.grad * e.grad + c.eps;
      e.state[1] = c.second(e.state[1], e.line);
      e.sum[0] = e.weight * e.weight;
    }
  };

  /// The next value of a row's or a column's state.
  SCHUSS_INLINE static float line(float state, float mean, const Coefficients& c) {
    return c.second(state, mean);
  }

  /// The two roots stay apart, since R C underflows where the gradient is zero.
  SCHUSS_INLINE static float row_factor(float state, float mean_state, const Coefficients& c) {
    return 1 / lane::sqrt(state / greater(mean_state, c.least_mean));
  }
  SCHUSS_INLINE static float column_factor(float state, const Coefficients& /*c*/) {
    return 1 / lane::sqrt(state);
  }

  template <class V>
  SCHUSS_INLINE static V direction(const Element<V>& e, const Coefficients& c) {
    const V scale = c.factored ? e.row * e.column : 1.0F / lane::sqrt(e.state[1]);
    return e.grad * lane::min(scale, lane::splat<V>(c.largest_scale));
  }

  struct Size {
    static constexpr Access kAccess = {.reads = kField1, .sums = 1, .line_factors = true};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      const V u = direction(e, c);
      e.sum[0] = u * u;
    }
  };

  SCHUSS_INLINE static void settle(Coefficients& c, const Options& o, const Step& step, int pass,
                                   const double* sums) {
    const double rms = sqrt(sums[0] / step.elements);
    if (pass == 0) {
      if (o.scale_parameter) c.rate = float(c.rate * greater(o.eps[1], rms));
      c.decay = o.torch_form ? decay_factor(step) : float(1 - c.rate * step.weight_decay);
    } else {
      c.rate = float(c.rate / greater(1.0, rms / o.clip_threshold));
    }
  }

  struct Update {
    static constexpr Access kAccess = {.reads = kField1, .writes = kWeight | kField0, .line_factors = true};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V u = c.rate * direction(e, c);
      if (c.averaged) u = e.state[0] = c.first(e.state[0], u);
      e.keep = c.decay;
      e.change = u;
    }
  };

  using Passes = TypeList<Moments, Size, Update>;
};

}  // namespace schuss::rules
