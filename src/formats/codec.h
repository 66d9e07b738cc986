/// What a storage format is made of.
///
/// A codec turns stored words into fp32 lanes and back, and never touches memory. It declares
///
///   Word, Extra   the integer stored per element in the main tensor and, if it has one, in a second
///   decode(Coded<V>, scale) -> V
///   encode(V, noise) -> Coded<V>
///
/// A blocked codec has instead one 32-bit scale per run of kBlock elements of a row, and encodes in two
/// stages. Nothing stored depends on the vector width or the device.
#pragma once

#include "formats/noise.h"
#include "lane/lane.h"

namespace schuss::formats {

using lane::bit_cast;
using lane::Bits;
using lane::kSignBit;
using lane::splat;

constexpr int kBlock = 256;
/// The upper half of infinity. Only NaN has a greater magnitude.
constexpr u32 kInfiniteHalf = 0x7f80;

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

/// The bits of x, with every NaN made one that rounding cannot carry out of.
template <class V>
SCHUSS_INLINE Bits<V> roundable(V x) {
  using Ints = lane::Ints<V>;
  constexpr u32 kNan = 0x7fc00000U;
  const auto positive = bit_cast<Bits<V>>(lane::min(bit_cast<Ints>(x), splat<Ints>(i32(kNan))));
  return lane::min(positive, splat<Bits<V>>(kNan | kSignBit));
}

}  // namespace schuss::formats
