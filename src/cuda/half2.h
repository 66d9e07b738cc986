/// Two 16-bit lanes in one register, for the 8-bit codecs. Device code.
#pragma once

#include "lane/lane.h"

namespace schuss::cuda {

/// Sums and products have to fit their lanes.
struct Half2 {
  u32 bits = 0;

  Half2() = default;
  SCHUSS_INLINE Half2(u16 both) : bits(both * 0x10001U) {}  // NOLINT(google-explicit-constructor)

  SCHUSS_INLINE static Half2 of(u32 bits) {
    Half2 x;
    x.bits = bits;
    return x;
  }
  SCHUSS_INLINE static Half2 upper_halves(u32 first, u32 second) {
    return of(__byte_perm(first, second, 0x7632));
  }
  /// The float whose upper half is that lane.
  [[nodiscard]] SCHUSS_INLINE float to_float(int which) const {
    return lane::bit_cast<float>(which == 0 ? bits << 16 : bits & 0xffff0000U);
  }

  SCHUSS_INLINE friend Half2 operator&(Half2 a, Half2 b) { return of(a.bits & b.bits); }
  SCHUSS_INLINE friend Half2 operator|(Half2 a, Half2 b) { return of(a.bits | b.bits); }
  SCHUSS_INLINE friend Half2 operator+(Half2 a, Half2 b) { return of(a.bits + b.bits); }
  SCHUSS_INLINE friend Half2 operator-(Half2 a, Half2 b) { return of(a.bits - b.bits); }
  SCHUSS_INLINE friend Half2 operator*(Half2 a, u16 factor) { return of(a.bits * factor); }
  SCHUSS_INLINE friend Half2 operator>>(Half2 a, u32 count) {
    return of(a.bits >> count) & u16(0xffffU >> count);
  }
  /// Zero wraps around.
  [[nodiscard]] SCHUSS_INLINE Half2 less_one() const { return of(__vadd2(bits, ~0U)); }
};

}  // namespace schuss::cuda

namespace schuss::lane {

template <>
SCHUSS_INLINE cuda::Half2 min(cuda::Half2 a, cuda::Half2 b) {
  return cuda::Half2::of(__vminu2(a.bits, b.bits));
}

template <>
SCHUSS_INLINE cuda::Half2 max(cuda::Half2 a, cuda::Half2 b) {
  return cuda::Half2::of(__vmaxu2(a.bits, b.bits));
}

template <>
SCHUSS_INLINE cuda::Half2 Halves<cuda::Half2>::zero_where_zero(cuda::Half2 x, cuda::Half2 test) {
  return x & min(test, cuda::Half2(1)) * 0xffff;
}

}  // namespace schuss::lane
