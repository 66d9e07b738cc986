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

/// The floats in a cache line. Loops take this many at a time, whatever the vector width.
constexpr int kLanes = 16;
/// Codecs take four vectors at a time, which narrow to bytes in few instructions.
constexpr int kBatch = 4 * kWidth;

/// Asks for the memory that a stream will need a few tiles from now. The hardware's own prefetcher stops at
/// every page, and idles while a tile is worked on in L1.
template <int kCount = 1, class T>
SCHUSS_INLINE void prefetch(const T* now) {
  constexpr int kAhead = 512;
  SCHUSS_UNROLL
  for (unsigned byte = 0; byte < kCount * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(now + kAhead) + byte);
  }
}

/// The first `count` lanes from memory, and zeros in any others.
template <class T>
SCHUSS_INLINE Words load_some(const T* from, i64 count) {
  if (count >= kWidth) return lane::load(from);
  T padded[kWidth] = {};
  for (i64 i = 0; i < count; ++i) padded[i] = lane::read<T>(from + i);
  return lane::load(padded);
}

template <class T>
SCHUSS_INLINE void store_some(T* to, Words words, i64 count) {
  if (count >= kWidth) return lane::store(to, words);
  T padded[kWidth];
  lane::store(padded, words);
  for (i64 i = 0; i < count; ++i) lane::write(to + i, padded[i]);
}

/// Decodes `count` elements of a tile, and pads them with zeros to a multiple of kLanes.
template <class Codec>
void decode(const Plane& plane, const Tile& tile, int count, float* out) {
  const auto* words = static_cast<const typename Codec::Word*>(plane.words) + tile.offset;
  const auto* extra =
      static_cast<const typename Codec::Extra*>(plane.extra) + (Codec::kHasExtra ? tile.offset : 0);
  const u32 scale = Codec::kBlocked ? static_cast<const u32*>(plane.extra)[tile.block] : 0;
  int i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    prefetch<kBatch>(words + i);
    if constexpr (Codec::kHasExtra) prefetch<kBatch>(extra + i);
    SCHUSS_UNROLL
    for (int k = i; k < i + kBatch; k += kWidth) {
      formats::Coded<Floats> coded = {lane::load(words + k)};
      if constexpr (Codec::kHasExtra) coded.extra = lane::load(extra + k);
      lane::write(out + k, Codec::decode(coded, scale));
    }
  }
  for (; i < count; i += kWidth) {
    formats::Coded<Floats> coded = {load_some(words + i, count - i)};
    if constexpr (Codec::kHasExtra) coded.extra = load_some(extra + i, count - i);
    lane::write(out + i, Codec::decode(coded, scale));
  }
  for (; i % kLanes != 0; i += kWidth) lane::write(out + i, Floats{});
}

template <class Codec>
SCHUSS_INLINE u32 block_scale(const u32* values, int count) {
  Words largest = {};
  Words smallest = ~Words{};
  const auto see = [&](Words words) __attribute__((always_inline)) {
    const Words magnitude = words & ~lane::kSignBit;
    largest = lane::max(largest, magnitude);
    smallest = lane::min(smallest, magnitude - 1U);
  };
  int i = 0;
#pragma GCC unroll 4
  for (; i + kWidth <= count; i += kWidth) see(lane::load(values + i));
  if (i < count) see(load_some(values + i, count - i));
  return Codec::scale_for(lane::greatest(largest), ~lane::greatest(~smallest));
}

template <class Codec>
void encode(const Plane& plane, const Tile& tile, int count, const float* values, const u32* noise,
            int index) {
  auto* words = static_cast<typename Codec::Word*>(plane.words) + tile.offset;
  auto* extra = static_cast<typename Codec::Extra*>(plane.extra) + (Codec::kHasExtra ? tile.offset : 0);
  u32 scale = 0;
  if constexpr (Codec::kBlocked) {
    scale = block_scale<Codec>(reinterpret_cast<const u32*>(values), count);
    static_cast<u32*>(plane.extra)[tile.block] = scale;
  }
  const auto coded_at = [&](int i) __attribute__((always_inline)) {
    const Words own = Codec::kNoisy ? formats::noise_for(index, lane::load(noise + i)) : Words{};
    return Codec::encode(lane::read<Floats>(values + i), own, scale);
  };
  int i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    const formats::Coded<Floats> c[] = {coded_at(i), coded_at(i + kWidth), coded_at(i + 2 * kWidth),
                                        coded_at(i + 3 * kWidth)};
    lane::store(words + i, c[0].word, c[1].word, c[2].word, c[3].word);
    if constexpr (Codec::kHasExtra) lane::store(extra + i, c[0].extra, c[1].extra, c[2].extra, c[3].extra);
  }
  for (; i < count; i += kWidth) {
    const formats::Coded<Floats> coded = coded_at(i);
    store_some(words + i, coded.word, count - i);
    if constexpr (Codec::kHasExtra) store_some(extra + i, coded.extra, count - i);
  }
}

inline void draw_noise(u32 start, int count, u32* noise) {
  Words counter = {};
  for (int i = 0; i < kWidth; ++i) counter[i] = i;
  counter += start;
#pragma GCC unroll 4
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
