/// Moves runs of elements between their stored form and fp32. Part of kernels.cpp.
#pragma once

#include <type_traits>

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

/// A plane's stored words, from some element on.
template <class Codec>
struct Stored {
  typename Codec::Word* words;
  typename Codec::Extra* extra;

  SCHUSS_INLINE Stored(const Plane& plane, i64 offset)
      : words(static_cast<typename Codec::Word*>(plane.words) + offset),
        extra(static_cast<typename Codec::Extra*>(plane.extra) + (Codec::kHasExtra ? offset : 0)) {}

  template <int kCount>
  SCHUSS_INLINE void prefetch(i64 i) const {
    cpu::prefetch<kCount>(words + i);
    if constexpr (Codec::kHasExtra) cpu::prefetch<kCount>(extra + i);
  }

  /// The vector that starts at `i`, of which only `count` elements need exist.
  [[nodiscard]] SCHUSS_INLINE Floats decode(i64 i, i64 count = kWidth, u32 scale = 0) const {
    formats::Coded<Floats> coded = {load_some(words + i, count)};
    if constexpr (Codec::kHasExtra) coded.extra = load_some(extra + i, count);
    return Codec::decode(coded, scale);
  }
};

// Each loop below is built twice: for a whole tile, where it needs no set-up and no tail, and for any other.

/// Decodes `count` elements of a tile, and pads them with zeros to a multiple of kLanes.
template <class Codec, bool kWhole = true>
[[gnu::noinline]] void decode(const Plane& plane, const Tile& tile, int count, float* out) {
  if (kWhole && count != kBlock) return decode<Codec, false>(plane, tile, count, out);
  const Stored<Codec> stored(plane, tile.offset);
  const u32 scale = Codec::kBlocked ? static_cast<const u32*>(plane.extra)[tile.block] : 0;
  int i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    stored.template prefetch<kBatch>(i);
    if constexpr (Codec::kBlocked) {
      lane::expand_bytes(stored.words + i, out + i,
                         [&](auto word) { return Codec::upper_half(word, scale); });
    } else {
      SCHUSS_UNROLL
      for (int k = i; k < i + kBatch; k += kWidth) lane::write(out + k, stored.decode(k));
    }
  }
  for (; i < count; i += kWidth) lane::write(out + i, stored.decode(i, count - i, scale));
  for (; i % kLanes != 0; i += kWidth) lane::write(out + i, Floats{});
}

/// Stores the scale that `encode` will use.
template <class Codec, bool kWhole = true>
[[gnu::noinline]] void choose_scale(const Plane& plane, const Tile& tile, int count, const float* values) {
  if (kWhole && count != kBlock) return choose_scale<Codec, false>(plane, tile, count, values);
  const auto* words = reinterpret_cast<const u32*>(values);
  Words largest = {};
  Words smallest = ~Words{};
  const auto see = [&](Words bits) __attribute__((always_inline)) {
    const Words magnitude = bits & ~lane::kSignBit;
    largest = lane::max(largest, magnitude);
    smallest = lane::min(smallest, magnitude - 1U);
  };
  int i = 0;
#pragma GCC unroll 4
  for (; i + kWidth <= count; i += kWidth) see(lane::load(words + i));
  if (i < count) see(load_some(words + i, count - i));
  static_cast<u32*>(plane.extra)[tile.block] =
      Codec::scale_for(lane::greatest(largest), ~lane::greatest(~smallest));
}

template <class Codec, bool kWhole = true>
[[gnu::noinline]] void encode(const Plane& plane, const Tile& tile, int count, const float* values,
                              const u32* noise, int index) {
  if (kWhole && count != kBlock) return encode<Codec, false>(plane, tile, count, values, noise, index);
  const auto [words, extra] = Stored<Codec>(plane, tile.offset);
  const u32 scale = Codec::kBlocked ? static_cast<const u32*>(plane.extra)[tile.block] : 0;
  const auto noise_at = [&](int i) __attribute__((always_inline)) {
    return Codec::kNoisy ? formats::noise_for(index, lane::load(noise + i)) : Words{};
  };
  const auto coded_at = [&](int i) __attribute__((always_inline)) {
    return Codec::encode(lane::read<Floats>(values + i), noise_at(i), scale);
  };
  int i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    if constexpr (std::is_same_v<Codec, formats::Int8<true>>) {
      Words dithered[4];
      SCHUSS_UNROLL
      for (int k = 0, at = i; k < 4; ++k, at += kWidth) {
        dithered[k] = Codec::dithered(lane::read<Floats>(values + at), noise_at(at), scale);
      }
      lane::compress_to_bytes(words + i, dithered,
                              [&](auto half) { return Codec::signed_code(half, scale); });
    } else {
      const formats::Coded<Floats> c[] = {coded_at(i), coded_at(i + kWidth), coded_at(i + 2 * kWidth),
                                          coded_at(i + 3 * kWidth)};
      lane::store(words + i, c[0].word, c[1].word, c[2].word, c[3].word);
      if constexpr (Codec::kHasExtra) lane::store(extra + i, c[0].extra, c[1].extra, c[2].extra, c[3].extra);
    }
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
  for (int i = 0; i < count; i += kBatch) {
    SCHUSS_UNROLL
    for (int k = 0; k < kBatch; k += kWidth, counter += kWidth)
      lane::store(noise + i + k, formats::scramble(counter));
  }
}

/// A codec's loops, to be chosen at run time.
struct Stream {
  void (*decode)(const Plane&, const Tile&, int, float*);
  void (*choose_scale)(const Plane&, const Tile&, int, const float*);  ///< Only if it is blocked.
  void (*encode)(const Plane&, const Tile&, int, const float*, const u32*, int);
  bool noisy;

  static Stream of(formats::Format format) {
    Stream stream = {};
    formats::All::at(format, [&]<class Codec>(Codec) {
      stream = {cpu::decode<Codec>, nullptr, cpu::encode<Codec>, Codec::kNoisy};
      if constexpr (Codec::kBlocked) stream.choose_scale = cpu::choose_scale<Codec>;
    });
    return stream;
  }
};

}  // namespace
}  // namespace schuss::cpu
