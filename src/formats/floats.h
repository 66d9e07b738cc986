/// Formats that store one floating-point number per element.
#pragma once

#include "formats/codec.h"

namespace schuss::formats {

struct Fp32 : Codec {
  using Word = u32;

  template <class V>
  SCHUSS_INLINE static V decode(Coded<V> coded, u32 /*scale*/) {
    return bit_cast<V>(coded.word);
  }
  template <class V>
  SCHUSS_INLINE static Coded<V> encode(V x, Bits<V> /*noise*/) {
    return {lane::bits(x)};
  }
};

/// Rounds to nearest, ties to even, as torch's cast does.
struct Bf16 : Codec {
  using Word = u16;

  template <class V>
  SCHUSS_INLINE static V decode(Coded<V> coded, u32 /*scale*/) {
    return bit_cast<V>(coded.word << 16);
  }
  template <class V>
  SCHUSS_INLINE static Coded<V> encode(V x, Bits<V> /*noise*/) {
    const Bits<V> bits = roundable(x);
    return {(bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16};
  }
};

/// Rounds to nearest, ties to even.
struct Fp16 : Codec {
  using Word = u16;

  template <class V>
  SCHUSS_INLINE static V decode(Coded<V> coded, u32 /*scale*/) {
    return lane::Traits<V>::from_half(coded.word);
  }
  template <class V>
  SCHUSS_INLINE static Coded<V> encode(V x, Bits<V> /*noise*/) {
    return {lane::Traits<V>::to_half(x)};
  }
};

/// bf16 that is right on average. Rounding to nearest would lose every change below 2^-9 of the value:
/// small updates, weight decay, and the decay of a second moment.
struct StochasticBf16 : Bf16 {
  static constexpr bool kNoisy = true;

  /// The upper half of this is x, with its magnitude rounded up as often as the lower half says.
  template <class V>
  SCHUSS_INLINE static Bits<V> dithered(V x, Bits<V> noise) {
    return lane::bits(x) + noise;
  }

  /// There is no noise where rounding up would make a finite x infinite, or spoil NaN.
  template <class V>
  SCHUSS_INLINE static Bits<V> safely_dithered(V x, Bits<V> noise) {
    constexpr u32 kLargest = (kInfiniteHalf - 1) << 16;
    return lane::abs(x) < bit_cast<float>(kLargest) ? dithered(x, noise) : lane::bits(x);
  }

  template <class V>
  SCHUSS_INLINE static Coded<V> encode(V x, Bits<V> noise) {
    return {safely_dithered(x, noise) >> 16};
  }
};

}  // namespace schuss::formats
