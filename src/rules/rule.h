/// What an update rule is made of. A rule knows nothing of pointers, formats, devices, clipping or shards.
/// docs/adding-a-rule.md walks through one.
#pragma once

#include "lane/lane.h"

namespace schuss::rules {

constexpr int kMaxFields = 4;
constexpr int kMaxSums = 3;
constexpr int kMaxCounters = 4;
constexpr int kMaxScalars = 2;

/// A plane is one value per element that a rule may change: the weight, then its state fields.
constexpr int kPlanes = 1 + kMaxFields;
constexpr u32 kWeight = 1;
constexpr u32 kField0 = 2;
constexpr u32 kField1 = 4;
constexpr u32 kField2 = 8;
constexpr u32 kField3 = 16;

/// State with one value per element. It starts as zeros.
struct Field {
  /// Weight-like state stays in fp32 whatever `state_dtype` says. Scratch is fp32 too, and lasts for one
  /// step.
  enum Kind : u8 { kSigned, kNonNegative, kWeightLike, kScratch };
  const char* name;
  Kind kind;
};

/// The numbers that an option accepts.
enum class Bound : u8 {
  kAny,
  kNonNegative,
  kPositive,
  kNonPositive,
  kBelowOne,   ///< [0, 1)
  kUpToOne,    ///< [0, 1]
  kInsideOne,  ///< (0, 1)
};

/// What one pass over a tensor touches.
struct Access {
  /// The passes of "step" run in order. Any other operation is a single pass that the user asks for.
  const char* operation = "step";
  bool grad = true;
  u32 reads = 0;  ///< Planes that are only read.
  /// Planes that are read and written. For the weight the pass sets Element::keep and Element::change.
  u32 writes = 0;
  /// How many of Element::sum are added up over the whole tensor, across shards too. They go to the rule's
  /// `settle`; those of the last pass go to its `metric`, and are gathered only on steps with metrics.
  int sums = 0;
  bool line_sums = false;     ///< Element::line is averaged over each row and each column.
  bool line_factors = false;  ///< Element::row and Element::column are read.
};

template <class V>
struct Element {
  V weight;
  V grad;  ///< Unscaled, clipped, and negated under `maximize`.
  V state[kMaxFields];
  V row, column;
  V sum[kMaxSums];
  V line;
  float keep = 1;
  V change;
};

/// What the engine stores, unless a modifier has a say.
template <class V>
SCHUSS_INLINE V new_weight(const Element<V>& e) {
  return e.keep * e.weight - e.change;
}

/// The gradient with L2 weight decay added.
template <class V>
SCHUSS_INLINE V grad_with_l2(const Element<V>& e, float weight_decay) {
  return weight_decay != 0 ? e.grad + weight_decay * e.weight : e.grad;
}

/// One tensor's step, after schedules.
struct Step {
  i64 count;  ///< Updates of this tensor, this one included.
  double lr, weight_decay;
  double elements;  ///< In the whole tensor.
  int dimensions;
  bool factored;           ///< The tensor has row and column state.
  const double* counters;  ///< The group's, if the rule has any.
  float* const* scalars;   ///< The tensor's, for `prepare` to move on.
};

/// An exponential moving average.
struct Average {
  float keep, take;

  /// 1 - beta is formed in double: in fp32 it is off by 1e-5 for a beta of 0.999.
  SCHUSS_INLINE static Average of(double beta) { return {float(beta), float(1 - beta)}; }

  template <class V>
  SCHUSS_INLINE V operator()(V average, V x) const {
    return keep * average + take * x;
  }
};

/// What an average that started at zero has to be divided by. Schedulers may change beta between steps, so
/// this is a power and not a running product.
SCHUSS_INLINE double bias_correction(double beta, i64 count) { return 1 - pow(beta, double(count)); }

/// The factor on the weight that decoupled weight decay amounts to.
SCHUSS_INLINE float decay_factor(const Step& step) { return float(1 - step.lr * step.weight_decay); }

/// The parts of a rule that most rules leave as they are.
struct Rule {
  static constexpr double kLr = 1e-3;
  static constexpr double kWeightDecay = 0;

  /// Names of the numbers that each group keeps, which `advance` moves once per applied step.
  static constexpr const char* kCounters[kMaxCounters] = {};
  /// Names of the numbers that each tensor keeps. They start as zeros.
  static constexpr const char* kScalars[kMaxScalars] = {};
  /// Names of the row state and the column state that tensors of two or more dimensions get.
  static constexpr const char* kLines[2] = {};
  /// Name of the metric that `metric` makes from the sums of the last pass, over all the rule's tensors.
  static constexpr const char* kMetric = nullptr;

  /// Its state follows the weight that it computes, so no modifier may change that.
  static constexpr bool kTracksWeight = false;
  /// The sums of the first of its two passes are added up over all its tensors, on all ranks. They go to
  /// `advance_by_sums(options, sums, counters)` once, and then to `settle`. Its groups share their counters.
  static constexpr bool kGlobalSums = false;

  /// Whether its decay of the weight is in Element::keep.
  static bool decays_by_keep(const auto& /*options*/) { return false; }
  /// Why these options exclude each other, if they do.
  static const char* conflict(const auto& /*options*/) { return nullptr; }
  /// Why `operation` does not run under these options, if it does not. For a step that is an error.
  static const char* excuse(const auto& /*options*/, int /*pass*/) { return nullptr; }
  /// Whether the rule picks its own rate, so that `lr` must be None.
  static bool sets_rate(const auto& /*options*/) { return false; }
  /// Planes whose values do not matter under these options. Such a field is not stored.
  static u32 unused(const auto& /*options*/, bool /*factored*/) { return 0; }
  static double metric(const double* /*sums*/) { return 0; }

  /// The members that `momentum_schedule` and `beta2_schedule` drive, if any.
  SCHUSS_INLINE static double* momentum_of(auto& o) {
    if constexpr (requires { o.betas; }) return &o.betas[0];
    if constexpr (requires { o.momentum; }) return &o.momentum;
    if constexpr (requires { o.beta1; }) return &o.beta1;
    return nullptr;
  }
  SCHUSS_INLINE static double* beta2_of(auto& o) {
    if constexpr (requires { o.betas; }) return &o.betas[1];
    if constexpr (requires { o.beta2; }) return &o.beta2;
    return nullptr;
  }

  SCHUSS_INLINE static void advance(const auto& /*options*/, double /*lr*/, double* /*counters*/) {}
  /// Finishes the coefficients of later passes from the sums of `pass`.
  SCHUSS_INLINE static void settle(auto& /*coefficients*/, const auto& /*options*/, const Step& /*step*/,
                                   int /*pass*/, const double* /*sums*/) {}
};

}  // namespace schuss::rules
