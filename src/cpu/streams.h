/// Loads, stores and prefetches the vectors of a tensor in memory, for all of the CPU's loops.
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

}  // namespace
}  // namespace schuss::cpu
