/// Sums whose bits do not depend on the vector width. Part of kernels.cpp.
#pragma once

#include "cpu/streams.h"

namespace schuss::cpu {
namespace {

using lane::Doubles;
using lane::Wide;

/// Element i of a run is added to lane i % kLanes in double, and the lanes are added up in order at the end.
struct Sum {
  static constexpr int kVectors = 2 * kLanes / kWidth;
  Doubles parts[kVectors];

  /// `x` is the `k`-th vector of a run of kLanes elements.
  SCHUSS_INLINE void add(int k, Wide x) {
    parts[2 * k] += x.low;
    parts[2 * k + 1] += x.high;
  }
  SCHUSS_INLINE void add_square(int k, Wide x) {
    parts[2 * k] = lane::add_square(parts[2 * k], x.low);
    parts[2 * k + 1] = lane::add_square(parts[2 * k + 1], x.high);
  }

  [[nodiscard]] SCHUSS_INLINE double total() const {
    double lanes[kLanes];
    __builtin_memcpy(lanes, parts, sizeof lanes);
    SCHUSS_UNROLL
    for (int half = kLanes / 2; half > 0; half /= 2) {
      SCHUSS_UNROLL
      for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    }
    return lanes[0];
  }
};

/// Calls `visit(k, values, wide, valid)` for each vector of a run, `k` being its place among kLanes elements.
/// Lanes past the end are zero in all three.
template <class Codec, bool kFromMemory, class Visit>
SCHUSS_INLINE void each_vector(const void* data, i64 count, Visit visit) {
  const auto* words = static_cast<const typename Codec::Word*>(data);
  i64 i = 0;
  const auto visit_lanes = [&](const typename Codec::Word* first) __attribute__((always_inline)) {
    SCHUSS_UNROLL
    for (int k = 0; k < kLanes / kWidth; ++k) {
      const auto* at = first + k * kWidth;
      const Floats x = Codec::decode(formats::Coded<Floats>{lane::load(at)}, 0);
      if constexpr (std::is_same_v<Codec, formats::Fp16>) {
        visit(k, x, lane::widen(x), ~Words{});
      } else {
        visit(k, x, lane::load_wide(at), ~Words{});
      }
    }
  };
  if constexpr (kFromMemory) {
    constexpr int kStride = 512 / sizeof(*words);
    for (; i + kStride <= count; i += kStride) {
      prefetch<kStride>(words + i + 2048 / sizeof(*words));
      SCHUSS_UNROLL
      for (int k = 0; k < kStride; k += kLanes) visit_lanes(words + i + k);
    }
  }
  for (; i + kLanes <= count; i += kLanes) visit_lanes(words + i);
  SCHUSS_UNROLL
  for (int k = 0; k < kLanes / kWidth; ++k, i += kWidth) {
    if (i >= count) break;
    const i64 left = lesser<i64>(kWidth, count - i);
    Words valid;
    for (int j = 0; j < kWidth; ++j) valid[j] = j < left ? ~0U : 0;
    const Floats x = Codec::decode(formats::Coded<Floats>{load_some(words + i, left)}, 0);
    visit(k, x, lane::widen(x), valid);
  }
}

/// A tile gives each lane at most 16 terms, which are few enough to add in fp32 first.
SCHUSS_INLINE void add_terms(const float* terms, int count, Sum& total) {
  Floats lanes[kLanes / kWidth] = {};
  each_vector<formats::Fp32, false>(
      terms, count, [&](int k, Floats x, Wide, Words) __attribute__((always_inline)) { lanes[k] += x; });
  SCHUSS_UNROLL
  for (int k = 0; k < kLanes / kWidth; ++k) total.add(k, lane::widen(lanes[k]));
}

SCHUSS_INLINE void add_squares(const float* values, int count, Sum& total) {
  Sum sum = {};
  each_vector<formats::Fp32, false>(
      values,
      count, [&](int k, Floats, Wide x, Words) __attribute__((always_inline)) { sum.add_square(k, x); });
  SCHUSS_UNROLL
  for (int k = 0; k < Sum::kVectors; ++k) total.parts[k] += sum.parts[k];
}

template <class Codec>
double sum_of_squares(const void* data, i64 count) {
  Sum sum = {};
  each_vector<Codec, true>(
      data,
      count, [&](int k, Floats, Wide x, Words) __attribute__((always_inline)) { sum.add_square(k, x); });
  return sum.total();
}

struct Summary {
  Sum squares, sum;
  Words least, most;  ///< Magnitudes order as their bits do.
  Words zeros;

  SCHUSS_INLINE static Summary empty() { return {{}, {}, ~Words{}, Words{}, Words{}}; }

  /// For a plain assignment GCC picks a string instruction, which takes as long as the sums of a tile.
  SCHUSS_INLINE void take(const Summary& other) {
    SCHUSS_UNROLL
    for (int k = 0; k < Sum::kVectors; ++k) {
      squares.parts[k] = other.squares.parts[k];
      sum.parts[k] = other.sum.parts[k];
    }
    least = other.least;
    most = other.most;
    zeros = other.zeros;
  }

  /// Only the first sweep counts zeros and prefetches. In the second, the rule's loop asks for memory, and
  /// doing so here too measured a tenth slower.
  template <class Codec, bool kIsGrad>
  void add(const void* data, i64 count) {
    Summary s;
    s.take(*this);
    each_vector<Codec, kIsGrad>(
        data, count, [&](int k, Floats x, Wide wide, Words valid) __attribute__((always_inline)) {
          const Words magnitude = lane::bits(lane::abs(x));
          s.squares.add_square(k, wide);
          s.sum.add(k, wide);
          s.least = lane::min(s.least, magnitude | ~valid);
          s.most = lane::max(s.most, magnitude);
          if constexpr (kIsGrad) s.zeros -= Words(magnitude == 0U) & valid;
        });
    take(s);
  }

  /// Writes the four columns that start at `first`, and returns the number of zeros.
  double write(const Launch& l, int first, i64 chunk) const {
    double count = 0;
    for (int i = 0; i < kWidth; ++i) count += zeros[i];
    l.partial(first + column::kSquares, chunk) = squares.total();
    l.partial(first + column::kSum, chunk) = sum.total();
    l.partial(first + column::kLeast, chunk) = -lane::bit_cast<float>(~lane::greatest(~least));
    l.partial(first + column::kMost, chunk) = lane::bit_cast<float>(lane::greatest(most));
    return count;
  }
};

}  // namespace
}  // namespace schuss::cpu
