/// What a storage format is made of.
///
/// A codec turns stored words into fp32 lanes and back, and never touches memory. It declares
///
///   Word, Extra   the integer stored per element in the main tensor and, if it has one, in a second
///   decode(Coded<V>, scale) -> V
///   encode(V, noise, scale) -> Coded<V>
///
/// A blocked codec has instead one 32-bit scale per run of kBlock elements of a row, from its `scale_for`.
/// Nothing stored depends on the vector width or the device.
#pragma once

#include "lane/lane.h"

namespace schuss::formats {

using lane::bit_cast;
using lane::Bits;
using lane::kSignBit;
using lane::splat;

constexpr int kBlock = 256;
constexpr u32 kInfinity = 0x7f800000U;

/// Stored integers, widened to 32 bits. Of a signed one, only the low bits are stored again.
template <class V>
struct Coded {
  Bits<V> word, extra = {};
};

struct Codec {
  using Extra = u8;
  static constexpr bool kHasExtra = false;
  static constexpr bool kNoisy = false;
  static constexpr bool kBlocked = false;
};

/// A bijection that spreads every bit over the word (Wellons' lowbias32).
template <class U>
SCHUSS_INLINE U scramble(U x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

/// Noise depends on nothing but these and an element's position in the whole tensor, so replicas agree and
/// a resumed run repeats. An element's noise is `scramble(key + position)`.
SCHUSS_INLINE u32 noise_key(u64 seed, u32 parameter, u64 step) {
  return scramble(scramble(scramble(scramble(u32(seed >> 32)) + u32(seed)) + parameter) + u32(step));
}

/// Codecs use the leading bits of their noise, so each of an element's values gets other bits in front.
template <class U>
SCHUSS_INLINE U noise_for(int plane, U noise) {
  return noise << (7 * plane);
}

/// Added to a float's bits before the `dropped` low ones are cut off, this rounds the magnitude up with the
/// probability that they express.
template <class U>
SCHUSS_INLINE U dither(U noise, u32 dropped) {
  return noise >> (32 - dropped);
}

/// No noise where rounding up would make a finite x infinite, or spoil infinity or NaN.
template <class V>
SCHUSS_INLINE Bits<V> safe_noise(V x, Bits<V> noise, u32 dropped) {
  return bit_cast<lane::Ints<V>>(lane::abs(x)) < i32(kInfinity - (1U << dropped)) ? noise : Bits<V>{};
}

/// The bits of x, with every NaN made one that rounding cannot carry out of.
template <class V>
SCHUSS_INLINE Bits<V> roundable(V x) {
  using Ints = lane::Ints<V>;
  constexpr u32 kNan = 0x7fc00000U;
  const auto positive = bit_cast<Bits<V>>(lane::min(bit_cast<Ints>(x), splat<Ints>(i32(kNan))));
  return lane::min(positive, splat<Bits<V>>(kNan | kSignBit));
}

}  // namespace schuss::formats
