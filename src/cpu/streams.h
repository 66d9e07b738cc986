/// Moves runs of elements between their stored form and fp32. Part of kernels.cpp.
#pragma once

#include <type_traits>

#include "cpu/blocks.h"
#include "decide/tables.h"

namespace schuss::cpu {
namespace {

SCHUSS_INLINE constexpr bool has(u32 planes, int p) { return (planes >> p & 1) != 0; }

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
      SCHUSS_UNROLL
      for (int k = i; k < i + kBatch; k += kShorts) {
        const auto [a, b] =
            InOrder::from_upper(Codec::upper_half(lane::load_shorts(stored.words + k), scale));
        lane::write(out + k, a);
        lane::write(out + k + kWidth, b);
      }
    } else {
      SCHUSS_UNROLL
      for (int k = i; k < i + kBatch; k += kWidth) lane::write(out + k, stored.decode(k));
    }
  }
  for (; i < count; i += kWidth) lane::write(out + i, stored.decode(i, count - i, scale));
  for (; i % kLanes != 0; i += kWidth) lane::write(out + i, Floats{});
}

template <class Codec, bool kWhole = true>
[[gnu::noinline]] void encode(const Plane& plane, const Tile& tile, int count, const float* values,
                              const u16* noise) {
  if (kWhole && count != kBlock) return encode<Codec, false>(plane, tile, count, values, noise);
  const auto [words, extra] = Stored<Codec>(plane, tile.offset);
  const auto coded_at = [&](int i) __attribute__((always_inline)) {
    return Codec::encode(lane::read<Floats>(values + i), Codec::kNoisy ? lane::load(noise + i) : Words{});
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

template <class Codec>
[[gnu::noinline]] void encode_block(const Plane& plane, const Tile& tile, int count, const float* values,
                                    const u16* noise) {
  alignas(64) u16 halves[kBlock];
  if (count != kBlock) __builtin_memset(halves, 0, sizeof halves);
  encode<typename Codec::Half>({halves}, {}, count, values, noise);
  const Range range = Range::of<Codec, true>(halves);
  const u32 scale = Codec::scale_for(range.largest, range.below_smallest);
  static_cast<u32*>(plane.extra)[tile.block] = scale;

  u8* const codes = static_cast<u8*>(plane.words) + tile.offset;
  u8 padded[kBlock];
  store_codes<Codec, true>(count == kBlock ? codes : padded, halves, noise, scale);
  if (count != kBlock) __builtin_memcpy(codes, padded, count);
}

/// A codec's loops, to be chosen at run time.
struct Stream {
  void (*decode)(const Plane&, const Tile&, int, float*);
  void (*encode)(const Plane&, const Tile&, int, const float*, const u16*);
  bool noisy;

  static Stream of(formats::Format format) {
    Stream stream = {};
    formats::All::at(format, [&]<class Codec>(Codec) {
      if constexpr (Codec::kBlocked) {
        stream = {cpu::decode<Codec>, encode_block<Codec>, Codec::kNoisy};
      } else {
        stream = {cpu::decode<Codec>, cpu::encode<Codec>, Codec::kNoisy};
      }
    });
    return stream;
  }
};

}  // namespace
}  // namespace schuss::cpu
