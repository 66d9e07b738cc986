#pragma once

#include "formats/codec.h"

namespace schuss::formats {

/// One byte per element: a window onto the numbers that have only a few mantissa bits.
///
/// Code 0 is zero. Code c > 0 is the float whose bits are (base + c) << dropped, so the spacing is
/// relative and small values are as precise as large ones. A block's scale word is base << 8 | dropped.
/// The window ends at the block's largest magnitude and keeps as many mantissa bits, from 3 to 7, as let it
/// reach down to the smallest. Signed codes have 127 magnitudes and a sign bit, and span up to 15 octaves;
/// unsigned ones have 255 and span up to 31.
///
/// Below the window a signed value becomes zero and an unsigned one the lowest code: either way a quotient
/// of the two moments shrinks, and never explodes.
///
/// Rounding is stochastic, since a second moment moves by far less than one code per step. That works only
/// because all windows lie on one grid: a value that has not moved is never rounded again. A scale that
/// divided the values would add fresh noise at every step, and the noise would pile up.
template <bool kSigned>
struct Int8 : Codec {
  using Word = u8;
  static constexpr bool kNoisy = true;
  static constexpr bool kBlocked = true;
  static constexpr u32 kCodes = kSigned ? 127 : 255;

  /// `largest` is the greatest magnitude's bits, and `smallest` the least of (bits - 1), in which zeros wrap
  /// around and drop out.
  SCHUSS_INLINE static u32 scale_for(u32 largest, u32 smallest) {
    if (largest == 0) return 16;
    // Counted, not searched for: a branch on this would be mispredicted in every other block.
    u32 dropped = 16;
    SCHUSS_UNROLL
    for (u32 d = 16; d < 20; ++d)
      dropped += ((largest - 1) >> d) + 1 - ((smallest + 1) >> d) >= kCodes ? 1 : 0;
    const u32 top = ((largest - 1) >> dropped) + 1;
    return (greater(top, kCodes) - kCodes) << 8 | dropped;
  }

  /// The upper half of the float that a code stands for. Lanes of 16 bits are enough for this.
  template <class H>
  SCHUSS_INLINE static H upper_half(H word, u32 scale) {
    const H code = kSigned ? word & u16(kCodes) : word;
    const H magnitude = code == 0 ? H{} : (code + u16(scale >> 8)) << (scale & 15U);
    return kSigned ? magnitude | (word << 8 & 0x8000) : magnitude;
  }

  /// The signed code at or below a float's upper half, likewise in lanes of 16 bits.
  template <class H>
  SCHUSS_INLINE static H signed_code(H half, u32 scale) {
    const H base = splat<H>(u16(scale >> 8));
    return (lane::max(H((half & 0x7fff) >> (scale & 15U)), base) - base) | (half >> 8 & 0x80);
  }

  /// The bits of x with its noise added.
  template <class V>
  SCHUSS_INLINE static Bits<V> dithered(V x, Bits<V> noise, u32 scale) {
    const u32 dropped = scale & 31U;
    const bool reaches_infinity = (scale >> 8) + kCodes >= kInfinity >> dropped;
    return lane::bits(x) + dither(reaches_infinity ? safe_noise(x, noise, dropped) : noise, dropped);
  }

  template <class V>
  SCHUSS_INLINE static V decode(Coded<V> coded, u32 scale) {
    return bit_cast<V>(upper_half(coded.word, scale) << 16);
  }

  template <class V>
  SCHUSS_INLINE static Coded<V> encode(V x, Bits<V> noise, u32 scale) {
    if constexpr (kSigned) return {signed_code(Bits<V>(dithered(x, noise, scale) >> 16), scale)};
    using Ints = lane::Ints<V>;
    const Ints code = bit_cast<Ints>((dithered(lane::abs(x), noise, scale) >> (scale & 31U)) - (scale >> 8));
    return {bit_cast<Bits<V>>(lane::max(code, lane::min(bit_cast<Ints>(lane::abs(x)), splat<Ints>(1))))};
  }
};

}  // namespace schuss::formats
