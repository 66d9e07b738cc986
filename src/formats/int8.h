#pragma once

#include "formats/floats.h"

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
///
/// A block is first rounded to `Half`. Its scale and its codes follow from those upper halves of the floats
/// alone, so lanes of 16 bits are enough for them, and H is either such a vector or lanes of 32 bits.
template <bool kSigned>
struct Int8 : Codec {
  using Word = TypeAt<kSigned ? 1 : 0, TypeList<u8, i8>>;
  using Half = StochasticBf16;
  static constexpr bool kNoisy = true;
  static constexpr bool kBlocked = true;
  static constexpr bool kHasSign = kSigned;
  static constexpr u32 kCodes = kSigned ? 127 : 255;

  template <class H>
  SCHUSS_INLINE static H magnitude(H half) {
    return half & 0x7fff;
  }

  /// `largest` is the greatest magnitude, and `below_smallest` the least of (magnitude - 1), in which zeros
  /// wrap around and drop out.
  SCHUSS_INLINE static u32 scale_for(u32 largest, u32 below_smallest) {
    const u32 smallest = below_smallest + 1;
    const auto top = [&](u32 shift) { return ((largest - 1) >> shift) + 1; };
    // The width of the range leaves two candidates. A search would be mispredicted in every other block.
    u32 shift = lane::highest_bit((largest - smallest) | kCodes) - lane::highest_bit(kCodes);
    shift = lesser(shift + (top(shift) - (smallest >> shift) >= kCodes ? 1 : 0), 4U);
    return largest == 0 ? 16 : (greater(top(shift), kCodes) - kCodes) << 8 | (16 + shift);
  }

  template <class H>
  SCHUSS_INLINE static H upper_half(H word, u32 scale) {
    const H code = kSigned ? H(word & u16(kCodes)) : word;
    const auto step = u16(1U << (scale & 15U));
    const H value = lane::Halves<H>::zero_where_zero((code + u16(scale >> 8)) * step, code);
    return kSigned ? H(value | (word & 0x8000)) : value;
  }

  template <class V>
  SCHUSS_INLINE static V decode(Coded<V> coded, u32 scale) {
    return bit_cast<V>(upper_half(coded.word, scale) << 16);
  }

  /// The bits of the noise that `code` uses: the lowest, which have had least say in the rounding to `Half`.
  /// It uses none where rounding up could make a finite value infinite.
  SCHUSS_INLINE static u16 noise_mask(u32 scale) {
    const u32 shift = scale & 15U;
    return u16(((scale >> 8) + kCodes) << shift < kInfiniteHalf ? (1U << shift) - 1 : 0);
  }

  /// Without the sign. `noise` has been masked.
  template <class H>
  SCHUSS_INLINE static H code(H magnitude, H noise, u32 scale) {
    const H code = lane::Halves<H>::excess((magnitude + noise) >> (scale & 15U), splat<H>(u16(scale >> 8)));
    return kSigned ? code : lane::max(code, lane::min(magnitude, splat<H>(u16(1))));
  }

  SCHUSS_INLINE static u32 encode(u32 half, u32 noise, u32 scale) {
    return code(magnitude(half), noise & noise_mask(scale), scale) | (kSigned ? half >> 8 & 0x80 : 0);
  }
};

}  // namespace schuss::formats
