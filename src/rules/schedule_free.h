#pragma once

#include "rules/rule.h"

namespace schuss::rules {

/// Schedule-Free AdamW and SGD (Defazio et al., arXiv:2405.15682).
///
/// z is the plain iterate, x a weighted average of it, and y = b x + (1 - b) z the point where gradients are
/// taken. Only z is state: the weight holds y in train mode and x in eval mode.
///
///   rate = lr min(1, t / warmup_steps)      w = t^r (largest rate so far)^weight_lr_power      c = w / sum w
///   d = g / (sqrt(v / c2) + eps) for AdamW or g for SGD, plus weight_decay y
///   y <- y + c (z - y) + rate (b (1 - c) - 1) d        z <- z - rate d
template <bool kAdam>
struct ScheduleFree : Rule {
  static constexpr const char* kName = kAdam ? "adamwschedulefree" : "sgdschedulefree";
  static constexpr double kLr = kAdam ? 0.0025 : 1.0;
  static constexpr Field kFields[] = {{"z", Field::kWeightLike}, {"exp_avg_sq", Field::kNonNegative}};
  static constexpr const char* kCounters[kMaxCounters] = {"k", "weight_sum", "lr_max", "scheduled_lr"};
  static constexpr bool kTracksWeight = true;
  enum Counter : u8 { kCount, kWeightSum, kLargestRate, kRate };

  struct Options {
    double betas[2] = {0.9, 0.999};
    double eps = 1e-8, r = 0, weight_lr_power = 2;
    i64 warmup_steps = 0;
    bool train_mode = false;

    void describe(auto& option) {
      if constexpr (kAdam) {
        option.pair("betas", betas, Bound::kBelowOne);
        option.number("eps", eps, Bound::kNonNegative);
      } else {
        option.number("momentum", betas[0], Bound::kInsideOne);
      }
      option.count("warmup_steps", warmup_steps);
      describe_average(option);
    }

    void describe_average(auto& option) {
      option.number("r", r, Bound::kAny);
      option.number("weight_lr_power", weight_lr_power, Bound::kNonNegative);
      option.flag("train_mode", train_mode);
    }
  };

  static const char* conflict(const Options& o) {
    return o.betas[0] == 0 ? "'betas' starts with 0, at which the average cannot be recovered. Use 0.9 or so."
                           : nullptr;
  }

  static const char* excuse(const Options& o, int pass) {
    if (pass == 1) return o.train_mode ? "it is in train mode already." : nullptr;
    return o.train_mode ? nullptr : "it is in eval mode. Call train() on the optimizer before training.";
  }

  static u32 unused(const Options& /*o*/, bool /*factored*/) { return kAdam ? 0 : kField1; }

  /// The average is recovered from the weight by the momentum, which therefore has to stay as it is.
  SCHUSS_INLINE static double* momentum_of(Options& /*o*/) { return nullptr; }
  SCHUSS_INLINE static double* beta2_of(Options& o) { return kAdam ? &o.betas[1] : nullptr; }

  SCHUSS_INLINE static double averaging_weight(const Options& o, const double* counters) {
    return pow(counters[kCount], o.r) * pow(counters[kLargestRate], o.weight_lr_power);
  }

  SCHUSS_INLINE static void advance(const Options& o, double lr, double* counters) {
    const double t = ++counters[kCount];
    counters[kRate] = t <= double(o.warmup_steps) ? lr * (t / double(o.warmup_steps)) : lr;
    counters[kLargestRate] = greater(counters[kLargestRate], counters[kRate]);
    counters[kWeightSum] += averaging_weight(o, counters);
  }

  struct Coefficients {
    Average second;
    float debias2, eps, l2, towards_z, y_rate, z_rate, to_train, to_eval;
    bool first;
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    const double* counters = step.counters;
    const double c = counters[kWeightSum] > 0 ? averaging_weight(o, counters) / counters[kWeightSum] : 0;
    return {.second = Average::of(o.betas[1]),
            .debias2 = float(1 / bias_correction(o.betas[1], greater<i64>(1, i64(counters[kCount])))),
            .eps = float(o.eps),
            .l2 = float(step.weight_decay),
            .towards_z = float(c),
            .y_rate = float(counters[kRate] * (o.betas[0] * (1 - c) - 1)),
            .z_rate = float(counters[kRate]),
            .to_train = float(1 - o.betas[0]),
            .to_eval = float(1 - 1 / o.betas[0]),
            .first = step.count == 1};
  }

  struct Update {
    static constexpr Access kAccess = {.writes = kWeight | kField0 | (kAdam ? kField1 : 0)};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V& z = e.state[0];
      if (c.first) z = e.weight;
      V d = e.grad;
      if constexpr (kAdam) {
        e.state[1] = c.second(e.state[1], d * d);
        d /= lane::sqrt(c.debias2 * e.state[1]) + c.eps;
      }
      d += c.l2 * e.weight;
      e.change = -(c.towards_z * (z - e.weight) + c.y_rate * d);
      z -= c.z_rate * d;
    }
  };

  template <bool kTrain>
  struct Switch {
    static constexpr Access kAccess = {
        .operation = kTrain ? "train" : "eval", .grad = false, .reads = kField0, .writes = kWeight};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      e.change = -((kTrain ? c.to_train : c.to_eval) * (e.state[0] - e.weight));
    }
  };

  using Passes = TypeList<Update, Switch<true>, Switch<false>>;
};

}  // namespace schuss::rules
