/// A tile's noise, and its way from upper halves to 8-bit codes, in lanes of 16 bits.
#pragma once

#include "formats/formats.h"
#include "lane/shorts.h"

namespace schuss::cpu {
namespace {

using formats::kBlock;
using lane::EvenOdd;
using lane::Floats;
using lane::InOrder;
using lane::kShorts;
using lane::kWidth;
using lane::Pair;
using lane::Shorts;
using lane::Words;

/// The noise counters of kShorts neighbours.
template <class Order>
class Counters {
 public:
  SCHUSS_INLINE Counters(formats::Noise noise, u32 position) : step_(noise.stride * kShorts) {
    Pair lanes = {};
    for (int i = 0; i < kWidth; ++i) lanes.a[i] = Order::index(0, i), lanes.b[i] = Order::index(1, i);
    now_ = {noise.counter(lanes.a + position), noise.counter(lanes.b + position)};
  }

  /// Stores their noise, returns it in lanes of 32 bits too, and moves on.
  SCHUSS_INLINE Pair draw(u16* to) {
    const Pair drawn = {formats::Noise::from_counter(now_.a), formats::Noise::from_counter(now_.b)};
    lane::write(to, Order::upper(now_));
    now_ = {now_.a + step_, now_.b + step_};
    return drawn;
  }

 private:
  Pair now_;
  u32 step_;
};

inline void draw_noise(formats::Noise noise, u32 position, u16* to) {
  Counters<EvenOdd> counters(noise, position);
  SCHUSS_UNROLL
  for (int i = 0; i < kBlock; i += kShorts) counters.draw(to + i);
}

/// What Int8::scale_for needs to know of a block. Without `kMayBeNegative`, a half is taken for its
/// magnitude.
struct Range {
  u32 largest, below_smallest;

  template <class Codec, bool kMayBeNegative>
  SCHUSS_INLINE static Range of(const u16* halves) {
    const auto magnitude = [&](int i) __attribute__((always_inline)) {
      const Shorts half = lane::load_shorts(halves + i);
      return kMayBeNegative ? Codec::magnitude(half) : half;
    };
    Shorts largest = magnitude(0), smallest = magnitude(0);
    SCHUSS_UNROLL
    for (int i = kShorts; i < kBlock; i += kShorts) {
      largest = lane::max(largest, magnitude(i));
      smallest = lane::min(smallest, magnitude(i));
    }
    Range range = {lane::least(~largest) ^ 0xffff, lane::least(smallest) - 1};
    if (range.below_smallest == ~0U) [[unlikely]] {  // Zeros have to drop out.
      smallest = ~Shorts{};
#pragma GCC unroll 1
      for (int i = 0; i < kBlock; i += kShorts) smallest = lane::min(smallest, magnitude(i) - 1);
      range.below_smallest = lane::least(smallest);
    }
    return range;
  }
};

/// Encodes a whole block.
template <class Codec, bool kMayBeNegative>
SCHUSS_INLINE void store_codes(u8* to, const u16* halves, const u16* noise, u32 scale) {
  // Or else GCC would keep the halves from the search for the range, and spill them.
  asm volatile("" : : "r"(halves), "r"(noise) : "memory");
  const u16 mask = Codec::noise_mask(scale);
  SCHUSS_UNROLL
  for (int i = 0; i < kBlock; i += 2 * kShorts) {
    Shorts half[2], codes[2];
    SCHUSS_UNROLL
    for (int k = 0, at = i; k < 2; ++k, at += kShorts) {
      half[k] = lane::load_shorts(halves + at);
      codes[k] = Codec::code(kMayBeNegative ? Codec::magnitude(half[k]) : half[k],
                             Shorts(lane::load_shorts(noise + at) & mask), scale);
    }
    const lane::Bytes signs = Codec::kHasSign ? lane::pack<true>(half[0], half[1]) & 0x80 : lane::Bytes{};
    lane::store_bytes(to + i, lane::pack(codes[0], codes[1]) | signs);
  }
}

}  // namespace
}  // namespace schuss::cpu
