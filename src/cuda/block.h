/// A CUDA block as a team. Device code: NVRTC compiles it, with no standard library.
#pragma once

#include "cuda/shape.h"
#include "decide/tables.h"

namespace schuss::cuda {

SCHUSS_INLINE int lane_number() { return int(threadIdx.x) % kWarpSize; }
SCHUSS_INLINE int warp_number() { return int(threadIdx.x) / kWarpSize; }

/// Combines a value over the warp in a fixed order. Every lane gets the result.
template <class T, class Combine>
SCHUSS_INLINE T across_warp(T x, Combine combine) {
  SCHUSS_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    x = combine(x, __shfl_xor_sync(~0U, x, distance));
  }
  return x;
}

SCHUSS_INLINE u32 warp_max(u32 x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0U, x);
#else
  return across_warp(x, [](u32 a, u32 b) { return greater(a, b); });
#endif
}

struct BlockTeam {
  const int rank = int(threadIdx.x);
  static constexpr int size = kThreads;

  SCHUSS_INLINE static void sync() { __syncthreads(); }
  SCHUSS_INLINE static double sum(double x) { return combine(column::kGrad + column::kSum, x); }
  SCHUSS_INLINE static double max(double x) { return combine(column::kGrad + column::kMost, x); }

 private:
  SCHUSS_INLINE static double combine(int like, double x) {
    __shared__ double by_warp[kWarps];
    x = across_warp(x, [&](double a, double b) { return column::combine(like, a, b); });
    if (lane_number() == 0) by_warp[warp_number()] = x;
    __syncthreads();
    x = by_warp[0];
    for (int warp = 1; warp < kWarps; ++warp) x = column::combine(like, x, by_warp[warp]);
    __syncthreads();
    return x;
  }
};

/// One thread's share of a chunk's statistics. Columns that are not in kColumns cost nothing.
template <u32 kColumns>
class Statistics {
 public:
  SCHUSS_INLINE void add(int which, double term) { sums_[which] += term; }

  SCHUSS_INLINE void add_square(int which, double x) { sums_[which] = fma(x, x, sums_[which]); }

  /// Adds `x` to the summary whose columns start at `first`.
  SCHUSS_INLINE void summarise(int first, float x) {
    add_square(first + column::kSquares, x);
    add(first + column::kSum, x);
    // Magnitudes order as their bits do, and the greatest complement is that of the least.
    const u32 magnitude = lane::bits(lane::abs(x));
    extremes_[first + column::kLeast] = greater(extremes_[first + column::kLeast], ~magnitude);
    extremes_[first + column::kMost] = greater(extremes_[first + column::kMost], magnitude);
  }

  /// Adds up the block, without atomics, and writes the chunk's partials.
  SCHUSS_INLINE void write(const Launch& l, i64 chunk) const {
    if constexpr (kColumns != 0) {
      __shared__ double by_warp[column::kCount][kWarps];
      SCHUSS_UNROLL
      for (int which = 0; which < column::kCount; ++which) {
        if ((kColumns >> which & 1) == 0) continue;
        const double value = over_warp(which);
        if (lane_number() == 0) by_warp[which][warp_number()] = value;
      }
      __syncthreads();
      const int which = int(threadIdx.x);
      if (which >= column::kCount || (kColumns >> which & 1) == 0) return;
      double value = column::neutral(which);
      for (int warp = 0; warp < kWarps; ++warp) value = column::combine(which, value, by_warp[which][warp]);
      l.partial(which, chunk) = value;
    }
  }

 private:
  [[nodiscard]] SCHUSS_INLINE double over_warp(int which) const {
    if (!column::is_maximum(which))
      return across_warp(sums_[which], [](double a, double b) { return a + b; });
    const u32 extreme = warp_max(extremes_[which]);
    const bool is_least = column::is_maximum(which + 1);
    // A warp that saw nothing has NaN as its least, which a maximum passes over.
    return is_least ? -lane::bit_cast<float>(~extreme) : lane::bit_cast<float>(extreme);
  }

  double sums_[column::kCount] = {};
  u32 extremes_[column::kCount] = {};
};

}  // namespace schuss::cuda
