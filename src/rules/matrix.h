#pragma once

#include "rules/adafactor.h"

namespace schuss::rules {

struct MatrixOptions {
  double momentum = kUnset;
  bool nesterov = false;
  bool momentum_sum = false;   ///< The momentum takes the whole gradient, not 1 - momentum of it.
  bool copies_weight = false;  ///< The rule reads the master weight, which takes the momentum's plane.
  enum Decay : u8 { kDecoupled, kAfterUpdate, kCoupled } decay = kDecoupled;
  Adafactor::Options adafactor;
  /// The rule's own, outside the sweeps. They pass through here so that schedules can drive them.
  double inner_momentum = kUnset, inner_beta2 = kUnset;
};

/// The two sweeps around every matrix rule. Between them, src/matrix turns the direction d into a change.
///
///   d = g + weight_decay p if the decay is coupled, else g
///   with a momentum:  m <- momentum m + k d;   d = k d + momentum m with Nesterov, else m
///   p <- p (1 - lr weight_decay) + lr change
///
/// With `kAdafactorRate` the rate and the decay are Adafactor's, and the change has that rate in it.
template <bool kAdafactorRate>
struct Matrix : Rule {
  static constexpr const char* kName = nullptr;
  static constexpr Field kFields[] = {{"momentum_buffer", Field::kSigned}, {"direction", Field::kScratch}};
  static constexpr int kWeightCopyPlane = 1, kDirectionPlane = 2;

  using Options = MatrixOptions;

  static bool sets_rate(const Options& o) { return kAdafactorRate && Adafactor::sets_rate(o.adafactor); }

  static bool decays_by_keep(const Options& o) { return o.decay != Options::kCoupled; }
  SCHUSS_INLINE static double* momentum_of(Options& o) {
    return o.momentum != kUnset ? &o.momentum : o.inner_momentum != kUnset ? &o.inner_momentum : nullptr;
  }
  SCHUSS_INLINE static double* beta2_of(Options& o) {
    return o.inner_beta2 != kUnset ? &o.inner_beta2 : nullptr;
  }

  static u32 unused(const Options& o, bool /*factored*/) {
    const bool reads_weight = o.decay == Options::kCoupled || (kAdafactorRate && o.adafactor.scale_parameter);
    if (o.copies_weight) return 0;
    return (reads_weight ? 0 : kWeight) | (o.momentum == kUnset ? kField0 : 0);
  }

  struct Coefficients {
    Average momentum;
    float l2, decay, rate;
    float inner_rate;    ///< For the change to have in it.
    float weight_decay;  ///< For a user's rule to read.
    bool has_momentum, nesterov, copies_weight;
    double inner_momentum, inner_beta2;
    Average inner_average;  ///< Of `inner_beta2`, for a rule that does not wait for the device.
  };

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    Coefficients c = {.momentum = Average::of(o.momentum),
                      .l2 = o.decay == Options::kCoupled ? float(step.weight_decay) : 0.0F,
                      .decay = o.decay == Options::kCoupled ? 1.0F : decay_factor(step),
                      .rate = float(step.lr),
                      .inner_rate = 1,
                      .weight_decay = float(step.weight_decay),
                      .has_momentum = o.momentum != kUnset,
                      .nesterov = o.nesterov,
                      .copies_weight = o.copies_weight,
                      .inner_momentum = o.inner_momentum,
                      .inner_beta2 = o.inner_beta2,
                      .inner_average = Average::of(o.inner_beta2)};
    if (o.momentum_sum) c.momentum.take = 1;
    if (o.decay == Options::kAfterUpdate) c.rate *= c.decay;
    if (step.count == 0) c.decay = 1;  // A call that only gathers statistics.
    return c;
  }

  struct Direction {
    static constexpr Access kAccess = {
        .reads = kWeight, .writes = kField0 | kField1, .sums = kAdafactorRate ? 1 : 0};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      V d = grad_with_l2(e, c.l2);
      if (c.has_momentum) {
        const V m = e.state[0] = c.momentum(e.state[0], d);
        d = c.nesterov ? c.momentum(m, d) : m;
      }
      if (c.copies_weight) e.state[0] = e.weight;
      e.state[1] = d;
      e.sum[0] = e.weight * e.weight;
    }
  };

  SCHUSS_INLINE static void settle(Coefficients& c, const Options& o, const Step& step, int pass,
                                   const double* sums) {
    Adafactor::Coefficients own = Adafactor::prepare(o.adafactor, step);
    Adafactor::settle(own, o.adafactor, step, pass, sums);
    c.decay = own.decay;
    c.rate = 1;
    // The rate of weights that have diverged is not finite, and would be refused in the middle of the step.
    c.inner_rate = is_finite(own.rate) ? own.rate : 0x1.fffffep127F;
  }

  struct Update {
    static constexpr Access kAccess = {.grad = false, .reads = kField1, .writes = kWeight};

    template <class V>
    SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {
      e.keep = c.decay;
      e.change = -(c.rate * e.state[1]);
    }
  };

  using Passes = TypeList<Direction, Update>;
};

}  // namespace schuss::rules
