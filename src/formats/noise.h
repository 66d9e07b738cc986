/// The noise of stochastic rounding: 16 bits for each element and step, which all its values share.
///
/// It depends on nothing but a key and the element's position in the whole tensor, so replicas agree and a
/// resumed run repeats.
#pragma once

#include "lane/base.h"

namespace schuss::formats {

/// A bijection that spreads every bit over the word (Wellons' lowbias32).
SCHUSS_INLINE u32 scramble(u32 x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

SCHUSS_INLINE u32 noise_key(u64 seed, u32 parameter, u64 step) {
  return scramble(scramble(scramble(scramble(u32(seed >> 32)) + u32(seed)) + parameter) + u32(step));
}

/// Dietzfelbinger's multiply-add-shift hash of the position, with new factors at each step. Going to the next
/// element costs one addition. An element's noise is uniform and independent from step to step, and that of
/// two elements is uncorrelated, so rounding errors add up as those of true random numbers do.
struct Noise {
  u32 start, stride;

  SCHUSS_INLINE static Noise of(u32 key) { return {key, scramble(~key)}; }

  template <class U>
  [[nodiscard]] SCHUSS_INLINE U counter(U position) const {
    return start + position * stride;
  }

  template <class U>
  SCHUSS_INLINE static U from_counter(U counter) {
    return counter >> 16;
  }
};

}  // namespace schuss::formats
