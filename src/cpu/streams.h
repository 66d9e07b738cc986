/// Moves runs of elements between their stored form and fp32. Part of kernels.cpp.
#pragma once

#include "decide/tables.h"
#include "lane/vector.h"

namespace schuss::cpu {
namespace {

using formats::kBlock;
using lane::Floats;
using lane::kWidth;
using lane::Words;

/// Asks for the memory that a stream will need a few tiles from now. The hardware's own prefetcher stops at
/// every page, and idles while a tile is worked on in L1.
template <class T>
SCHUSS_INLINE void prefetch(const T* now) {
  constexpr int kAhead = 512;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<__UINTPTR_TYPE__>(now) +
                                                   kAhead * sizeof(T)));  // NOLINT(performance-no-int-to-ptr)
}

/// The first `count` lanes from memory, and zeros in the rest.
template <class T>
SCHUSS_INLINE Words load_some(const T* from, i64 count) {
  T padded[kWidth] = {};
  for (i64 i = 0; i < count; ++i) padded[i] = lane::read<T>(from + i);
  return lane::load(padded);
}

template <class T>
SCHUSS_INLINE void store_some(T* to, Words words, i64 count) {
  T padded[kWidth];
  lane::store(padded, words);
  for (i64 i = 0; i < count; ++i) lane::write(to + i, padded[i]);
}

/// Decodes `count` elements of a tile, and pads them with zeros to whole vectors.
template <class Codec>
void decode(const Plane& plane, const Tile& tile, int count, float* out) {
  const auto* words = static_cast<const typename Codec::Word*>(plane.words) + tile.offset;
  const auto* extra =
      static_cast<const typename Codec::Extra*>(plane.extra) + (Codec::kHasExtra ? tile.offset : 0);
  const u32 scale = Codec::kBlocked ? static_cast<const u32*>(plane.extra)[tile.block] : 0;
  int i = 0;
#pragma GCC unroll 2
  for (; i + kWidth <= count; i += kWidth) {
    formats::Coded<Floats> coded = {lane::load(words + i)};
    prefetch(words + i);
    if constexpr (Codec::kHasExtra) {
      coded.extra = lane::load(extra + i);
      prefetch(extra + i);
    }
    lane::write(out + i, Codec::decode(coded, scale));
  }
  if (i == count) return;
  formats::Coded<Floats> coded = {load_some(words + i, count - i)};
  if constexpr (Codec::kHasExtra) coded.extra = load_some(extra + i, count - i);
  lane::write(out + i, Codec::decode(coded, scale));
}

template <class Codec>
SCHUSS_INLINE u32 block_scale(const float* values, int count) {
  Words largest = {};
  Words smallest = ~Words{};
  for (int i = 0; i < count; i += kWidth) {
    const Words words = i + kWidth <= count ? lane::load(reinterpret_cast<const u32*>(values + i))
                                            : load_some(reinterpret_cast<const u32*>(values + i), count - i);
    largest = lane::max(largest, words & ~lane::kSignBit);
    smallest = lane::min(smallest, (words & ~lane::kSignBit) - 1U);
  }
  u32 most = 0;
  u32 least = ~0U;
  for (int i = 0; i < kWidth; ++i) {
    most = greater<u32>(most, largest[i]);
    least = lesser<u32>(least, smallest[i]);
  }
  return Codec::scale_for(most, least);
}

template <class Codec>
void encode(const Plane& plane, const Tile& tile, int count, const float* values, const u32* noise,
            int index) {
  auto* words = static_cast<typename Codec::Word*>(plane.words) + tile.offset;
  auto* extra = static_cast<typename Codec::Extra*>(plane.extra) + (Codec::kHasExtra ? tile.offset : 0);
  u32 scale = 0;
  if constexpr (Codec::kBlocked)
    scale = static_cast<u32*>(plane.extra)[tile.block] = block_scale<Codec>(values, count);
  const auto coded_at = [&](int i) __attribute__((always_inline)) {
    const Words own = Codec::kNoisy ? formats::noise_for(index, lane::load(noise + i)) : Words{};
    return Codec::encode(lane::read<Floats>(values + i), own, scale);
  };
  int i = 0;
#pragma GCC unroll 2
  for (; i + kWidth <= count; i += kWidth) {
    const formats::Coded<Floats> coded = coded_at(i);
    lane::store(words + i, coded.word);
    if constexpr (Codec::kHasExtra) lane::store(extra + i, coded.extra);
  }
  if (i == count) return;
  const formats::Coded<Floats> coded = coded_at(i);
  store_some(words + i, coded.word, count - i);
  if constexpr (Codec::kHasExtra) store_some(extra + i, coded.extra, count - i);
}

inline void draw_noise(u32 start, int count, u32* noise) {
  Words counter;
  for (int i = 0; i < kWidth; ++i) counter[i] = start + i;
  for (int i = 0; i < count; i += kWidth, counter += kWidth)
    lane::store(noise + i, formats::scramble(counter));
}

/// A codec's loops, to be chosen at run time.
struct Stream {
  void (*decode)(const Plane&, const Tile&, int, float*);
  void (*encode)(const Plane&, const Tile&, int, const float*, const u32*, int);
  bool noisy;

  static Stream of(formats::Format format) {
    Stream stream = {};
    formats::All::at(format, [&]<class Codec>(Codec) {
      stream = {cpu::decode<Codec>, cpu::encode<Codec>, Codec::kNoisy};
    });
    return stream;
  }
};

}  // namespace
}  // namespace schuss::cpu
