#pragma once

#include "lane/base.h"

namespace schuss {

/// The latest losses or gradient norms, oldest first, against which a spike is judged as OLMo-core does.
struct History {
  static constexpr int kMaxWindow = 1024;

  i64 count;
  i64 oldest;
  double ring[kMaxWindow];

  [[nodiscard]] SCHUSS_INLINE double at(i64 i) const { return ring[(oldest + i) % kMaxWindow]; }

  /// A value above this is a spike: `sigma` sample deviations above the mean of the last `window` values.
  /// There is none until half a window is known, the next value included, and two others give a deviation.
  [[nodiscard]] SCHUSS_INLINE double threshold(double sigma, i64 window) const {
    const i64 known = lesser(count, window);
    if (known < 2 || known + 1 < window / 2) return kHuge;
    double mean = 0;
    for (i64 i = count - known; i < count; ++i) mean += at(i);
    mean /= double(known);
    double squares = 0;
    for (i64 i = count - known; i < count; ++i) squares += (at(i) - mean) * (at(i) - mean);
    return mean + sigma * sqrt(squares / double(known - 1));
  }

  /// Spikes are kept, so that a lasting rise is accepted in the end. A value that is not finite is not: it
  /// would spoil every judgement for a whole window.
  SCHUSS_INLINE void push(double value, i64 window) {
    if (!is_finite(value)) return;
    for (; count >= window; --count) oldest = (oldest + 1) % kMaxWindow;
    ring[(oldest + count++) % kMaxWindow] = value;
  }
};

}  // namespace schuss
