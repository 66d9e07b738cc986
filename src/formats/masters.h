/// Formats that keep more precision beside a 16-bit weight. The weight belongs to the user, who may
/// overwrite it between steps, so it always decides the value to within its own rounding.
#pragma once

#include "formats/floats.h"

namespace schuss::formats {

/// A bf16 weight and a signed remainder of its magnitude. With 16 more bits the pair is exactly an fp32
/// number; with 8 it is that number rounded to 24 bits. The remainder's range is one short on the positive
/// side, which is why the weight rounds ties away from zero.
template <class Remainder>
struct Split : Codec {
  using Word = u16;
  using Extra = Remainder;
  static constexpr bool kHasExtra = true;
  static constexpr int kDropped = 16 - 8 * sizeof(Remainder);

  template <class V>
  SCHUSS_INLINE static V decode(Coded<V> coded, u32 /*scale*/) {
    const Bits<V> weight = coded.word << 16;
    const Bits<V> whole = weight + (coded.extra << kDropped);
    // A weight that the user has zeroed may still have a negative remainder beside it, which flips the sign.
    return bit_cast<V>(bit_cast<lane::Ints<V>>(whole ^ weight) < 0 ? weight : whole);
  }

  template <class H>
  struct Halves {
    H upper, lower;
  };
  /// `decode` for vectors of 16-bit lanes.
  template <class H>
  SCHUSS_INLINE static Halves<H> halves(H word, H extra) {
    using Signed = decltype(word < extra);
    const H least = lane::Halves<H>::zero_where_zero(splat<H>(u16(0x8000)), word & 0x7fff);
    const Signed remainder = lane::max(Signed(extra), Signed(least));
    return {word + H(remainder >> 15), H(remainder) << kDropped};
  }

  /// The upper half of this is the weight, and `remainder` takes the lower half.
  template <class U>
  SCHUSS_INLINE static U rounded(U bits) {
    return bits + (0x8000U + ((1U << kDropped) >> 1));
  }
  template <class H>
  SCHUSS_INLINE static H remainder(H lower_half) {
    return (lower_half ^ 0x8000) >> kDropped;
  }

  template <class V>
  SCHUSS_INLINE static Coded<V> encode(V x, Bits<V> /*noise*/) {
    const Bits<V> bits = rounded(roundable(x));
    return {bits >> 16, remainder(bits)};
  }

  /// The remainder that comes nearest to x beside a weight that another format has rounded.
  SCHUSS_INLINE static Extra extra_beside(u32 word, float x) {
    constexpr i32 kReach = 0x8000 >> kDropped;
    const i32 gap = i32(roundable(lane::abs(x)) + ((1U << kDropped) >> 1)) - i32(word << 16 & ~kSignBit);
    return Extra(lane::max(-kReach, lane::min(gap >> kDropped, kReach - 1)));
  }
};

/// A weight and a whole fp32 copy. Where the copy no longer rounds to the weight, the weight wins; that is
/// also how a copy that starts as zeros is filled.
template <class Narrow>
struct Master : Codec {
  using Word = u16;
  using Extra = u32;
  static constexpr bool kHasExtra = true;

  template <class V>
  SCHUSS_INLINE static V decode(Coded<V> coded, u32 /*scale*/) {
    const V master = bit_cast<V>(coded.extra);
    return Narrow::encode(master, Bits<V>{}).word == coded.word ? master : Narrow::decode(coded, 0);
  }
  template <class V>
  SCHUSS_INLINE static Coded<V> encode(V x, Bits<V> noise) {
    return {Narrow::encode(x, noise).word, lane::bits(x)};
  }

  /// The copy nearest to x that rounds to a weight from another format, which may have broken a tie the
  /// other way.
  SCHUSS_INLINE static Extra extra_beside(u32 word, float x) {
    return lane::bits(x) + (Narrow::encode(x, 0U).word == word ? 0 : 1);
  }
};

}  // namespace schuss::formats
