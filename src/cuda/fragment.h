/// One thread's share of a tile, between memory and registers. Device code.
#pragma once

#include "cuda/block.h"

namespace schuss::cuda {

/// The place in the tile of a thread's `j`-th element. Threads take turns with runs of kRun neighbours.
template <int kRun>
SCHUSS_INLINE int place(int j) {
  return (j / kRun * kWarpSize + lane_number()) * kRun + j % kRun;
}

/// A pointer read from a table could be to any address space, and allowing for that costs registers.
SCHUSS_INLINE void assume_global(const void* pointer) { __builtin_assume(__isGlobal(pointer)); }

/// Stored integers, packed as they lie in memory. They are unpacked only when they are used, so that all of a
/// tile's loads are in flight together.
template <class T, int kRun>
class Fragment {
 public:
  /// Elements past `count` read as zero.
  SCHUSS_INLINE void load(const void* tensor, i64 offset, int count) {
    const T* tile = static_cast<const T*>(tensor) + offset;
    assume_global(tile);
    if (is_wide(tile, count)) {
      SCHUSS_UNROLL
      for (int j = 0; j < kItems; j += kPerAccess) {
        const Access access = *reinterpret_cast<const Access*>(tile + place<kRun>(j));
        SCHUSS_UNROLL
        for (int w = 0; w < kWordsPerAccess; ++w) words_[j / kPerWord + w] = access.words[w];
      }
      return;
    }
    SCHUSS_UNROLL
    for (int j = 0; j < kItems; ++j) set(j, place<kRun>(j) < count ? u32(tile[place<kRun>(j)]) : 0);
  }

  SCHUSS_INLINE void store(void* tensor, i64 offset, int count) const {
    T* tile = static_cast<T*>(tensor) + offset;
    assume_global(tile);
    if (is_wide(tile, count)) {
      SCHUSS_UNROLL
      for (int j = 0; j < kItems; j += kPerAccess) {
        Access access;
        SCHUSS_UNROLL
        for (int w = 0; w < kWordsPerAccess; ++w) access.words[w] = words_[j / kPerWord + w];
        *reinterpret_cast<Access*>(tile + place<kRun>(j)) = access;
      }
      return;
    }
    SCHUSS_UNROLL
    for (int j = 0; j < kItems; ++j) {
      if (place<kRun>(j) < count) tile[place<kRun>(j)] = T(get(j));
    }
  }

  /// Widened according to T's signedness.
  [[nodiscard]] SCHUSS_INLINE u32 get(int j) const { return u32(T(words_[j / kPerWord] >> shift(j))); }

  /// Must be called for each `j` in rising order.
  SCHUSS_INLINE void set(int j, u32 value) {
    const u32 part = (value & (~0U >> (32 - 8 * sizeof(T)))) << shift(j);
    words_[j / kPerWord] = j % kPerWord == 0 ? part : words_[j / kPerWord] | part;
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kPerAccess = lesser<int>(kRun, 16 / sizeof(T));
  static constexpr int kWordsPerAccess = kPerAccess / kPerWord;

  struct alignas(4 * kWordsPerAccess) Access {
    u32 words[kWordsPerAccess];
  };

  SCHUSS_INLINE static int shift(int j) { return j % kPerWord * 8 * int(sizeof(T)); }

  /// Decided per tensor: gradients in a DDP or FSDP bucket are often misaligned beside aligned state.
  SCHUSS_INLINE static bool is_wide(const T* tile, int count) {
    return count >= formats::kBlock && reinterpret_cast<u64>(tile) % sizeof(Access) == 0;
  }

  u32 words_[kItems / kPerWord];
};

/// A plane's fragments in one codec.
template <class Codec, int kRun>
class Stored {
 public:
  SCHUSS_INLINE void load(const Plane& plane, const Tile& tile, int count) {
    words_.load(plane.words, tile.offset, count);
    if constexpr (Codec::kHasExtra) extra_.load(plane.extra, tile.offset, count);
    if constexpr (Codec::kBlocked) scale_ = static_cast<const u32*>(plane.extra)[tile.block];
  }

  [[nodiscard]] SCHUSS_INLINE float decode(int j) const {
    return Codec::decode(formats::Coded<float>{words_.get(j), Codec::kHasExtra ? extra_.get(j) : 0}, scale_);
  }

  SCHUSS_INLINE void store(const Plane& plane, const Tile& tile, int count, const float (&values)[kItems],
                           const u32 (&noise)[kItems], int index) {
    if constexpr (Codec::kBlocked) {
      u32 largest = 0;
      u32 smallest = ~0U;
      SCHUSS_UNROLL
      for (int j = 0; j < kItems; ++j) {
        const u32 magnitude = place<kRun>(j) < count ? lane::bits(lane::abs(values[j])) : 0;
        largest = greater(largest, magnitude);
        smallest = lesser(smallest, magnitude - 1);
      }
      scale_ = Codec::scale_for(across_warp(largest, [](u32 a, u32 b) { return greater(a, b); }),
                                across_warp(smallest, [](u32 a, u32 b) { return lesser(a, b); }));
      if (lane_number() == 0) static_cast<u32*>(plane.extra)[tile.block] = scale_;
    }
    SCHUSS_UNROLL
    for (int j = 0; j < kItems; ++j) {
      const formats::Coded<float> coded =
          Codec::encode(values[j], formats::noise_for(index, noise[j]), scale_);
      words_.set(j, coded.word);
      extra_.set(j, coded.extra);
    }
    words_.store(plane.words, tile.offset, count);
    if constexpr (Codec::kHasExtra) extra_.store(plane.extra, tile.offset, count);
  }

 private:
  Fragment<typename Codec::Word, kRun> words_;
  Fragment<typename Codec::Extra, kRun> extra_;
  u32 scale_ = 0;
};

}  // namespace schuss::cuda
