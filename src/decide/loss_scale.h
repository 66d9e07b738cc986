/// The loss scale that keeps fp16 gradients in range.
#pragma once

#include "lane/base.h"

namespace schuss {

struct LossScaleOptions {
  bool dynamic = false;
  bool consecutive_hysteresis = false;  ///< Every clean step restores the tolerance, not only growth.
  double initial = 1;
  double min = 0, max = kHuge;
  i64 window = 0;      ///< Clean steps in a row after which the scale doubles.
  i64 hysteresis = 1;  ///< The overflow, counted since the last growth, from which each one halves the scale.
  i64 lag = 0;         ///< Extra clean steps before the first growth after an overflow.
};

struct LossScale {
  float scale;  ///< A float, as the tensor that multiplies the loss is a view of it.
  i64 clean_steps;
  i64 tolerance;

  SCHUSS_INLINE static LossScale start(const LossScaleOptions& o) {
    return {float(o.initial), -o.lag, o.hysteresis};
  }

  SCHUSS_INLINE void advance(const LossScaleOptions& o, bool overflow) {
    // Neither 0 nor infinity could be left again.
    constexpr double kLeast = 0x1p-126;
    constexpr double kMost = 0x1p127;
    if (overflow) {
      clean_steps = -o.lag;
      if (--tolerance <= 0) scale = float(greater(scale / 2.0, greater(o.min, kLeast)));
      return;
    }
    if (o.consecutive_hysteresis) tolerance = o.hysteresis;
    if (++clean_steps < o.window) return;
    clean_steps = 0;
    tolerance = o.hysteresis;
    scale = float(lesser(scale * 2.0, lesser(o.max, kMost)));
  }
};

}  // namespace schuss
