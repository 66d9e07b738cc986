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
    u32 dropped = 16;
    while (dropped < 20 && ((largest - 1) >> dropped) + 1 - ((smallest + 1) >> dropped) >= kCodes) ++dropped;
    const u32 top = ((largest - 1) >> dropped) + 1;
    return (greater(top, kCodes) - kCodes) << 8 | dropped;
  }

  template <class V>
  SCHUSS_INLINE static V decode(Coded<V> coded, u32 scale) {
    const Bits<V> code = kSigned ? coded.word & kCodes : coded.word;
    const Bits<V> magnitude = code == 0U ? Bits<V>{} : (code + (scale >> 8)) << (scale & 31U);
    return bit_cast<V>(kSigned ? magnitude | (coded.word << 24 & kSignBit) : magnitude);
  }

  template <class V>
  SCHUSS_INLINE static Coded<V> encode(V x, Bits<V> noise, u32 scale) {
    using U = Bits<V>;
    const U magnitude = lane::bits(lane::abs(x));
    const U base = splat<U>(scale >> 8);
    const U code = lane::max(round_stochastically(magnitude, noise, scale & 31U), base) - base;
    if constexpr (kSigned) return {code | (lane::bits(x) & kSignBit) >> 24};
    return {lane::max(code, lane::min(magnitude, splat<U>(1U)))};
  }
};

}  // namespace schuss::formats
