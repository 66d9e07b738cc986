/// One thread's share of a tile, between memory and registers. Device code.
#pragma once

#include "cuda/block.h"
#include "cuda/half2.h"

namespace schuss::cuda {

/// The place in the tile of a thread's `j`-th element. Threads take turns with runs of kRun neighbours.
template <int kRun>
SCHUSS_INLINE int place(int j) {
  return (j / kRun * kWarpSize + lane_number()) * kRun + j % kRun;
}

/// A pointer read from a table could be to any address space, and allowing for that costs registers.
SCHUSS_INLINE void assume_global(const void* pointer) { __builtin_assume(__isGlobal(pointer)); }

/// Stored integers, packed as they lie in memory. They are unpacked only when they are used, so that all of a
/// tile's loads are in flight together. `kWhole` promises a whole tile at an aligned address.
template <class T, int kRun, bool kWhole>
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

  SCHUSS_INLINE static bool is_aligned(const void* tensor, i64 offset) {
    return reinterpret_cast<u64>(static_cast<const T*>(tensor) + offset) % sizeof(Access) == 0;
  }

  /// Widened according to T's signedness.
  [[nodiscard]] SCHUSS_INLINE u32 get(int j) const { return u32(T(words_[j / kPerWord] >> shift(j))); }

  /// Of bytes: four neighbours, starting at `j`.
  [[nodiscard]] SCHUSS_INLINE u32& word(int j) { return words_[j / kPerWord]; }
  [[nodiscard]] SCHUSS_INLINE u32 word(int j) const { return words_[j / kPerWord]; }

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
    return kWhole || (count >= formats::kBlock && is_aligned(tile, 0));
  }

  u32 words_[kItems / kPerWord];
};

/// A plane's fragments in one codec.
template <class Codec, int kRun, bool kWhole = false>
class Stored {
 public:
  SCHUSS_INLINE static bool is_aligned(const Plane& plane, i64 offset) {
    return decltype(words_)::is_aligned(plane.words, offset) &&
           (!Codec::kHasExtra || decltype(extra_)::is_aligned(plane.extra, offset));
  }

  SCHUSS_INLINE void load(const Plane& plane, const Tile& tile, int count) {
    words_.load(plane.words, tile.offset, count);
    if constexpr (Codec::kHasExtra) extra_.load(plane.extra, tile.offset, count);
    if constexpr (Codec::kBlocked) scale_ = scale(plane, tile);
  }

  [[nodiscard]] SCHUSS_INLINE float decode(int j) const {
    if constexpr (Codec::kBlocked) {
      // A signed code goes into both bytes of its lane, which puts its sign on top.
      const u32 bytes =
          (Codec::kHasSign ? 0x1100 : 0x4140) + (j % 4 < 2 ? 0 : 0x0202 + Codec::kHasSign * 0x2020);
      return Codec::upper_half(Half2::of(__byte_perm(words_.word(j), 0, bytes)), scale_).to_float(j % 2);
    } else {
      return Codec::decode(formats::Coded<float>{words_.get(j), Codec::kHasExtra ? extra_.get(j) : 0}, 0);
    }
  }

  SCHUSS_INLINE void store(const Plane& plane, const Tile& tile, int count, const float (&values)[kItems],
                           const u32 (&noise)[kItems]) {
    if constexpr (Codec::kBlocked) {
      encode_block(count, values, noise);
      if (lane_number() == 0) scale(plane, tile) = scale_;
    } else {
      SCHUSS_UNROLL
      for (int j = 0; j < kItems; ++j) {
        const formats::Coded<float> coded = Codec::encode(values[j], noise[j]);
        words_.set(j, coded.word);
        extra_.set(j, coded.extra);
      }
    }
    words_.store(plane.words, tile.offset, count);
    if constexpr (Codec::kHasExtra) extra_.store(plane.extra, tile.offset, count);
  }

 private:
  SCHUSS_INLINE static u32& scale(const Plane& plane, const Tile& tile) {
    assume_global(plane.extra);
    return static_cast<u32*>(plane.extra)[tile.block];
  }

  SCHUSS_INLINE void encode_block(int count, const float (&values)[kItems], const u32 (&noise)[kItems]) {
    const auto rounded = [&](int j) {
      return kWhole || place<kRun>(j) < count ? Codec::Half::safely_dithered(values[j], noise[j]) : 0;
    };
    Half2 halves[kItems / 2];
    Half2 largest = 0;
    Half2 below_smallest = 0xffff;
    SCHUSS_UNROLL
    for (int k = 0; k < kItems / 2; ++k) {
      halves[k] = Half2::upper_halves(rounded(2 * k), rounded(2 * k + 1));
      largest = lane::max(largest, Codec::magnitude(halves[k]));
      below_smallest = lane::min(below_smallest, Codec::magnitude(halves[k]).less_one());
    }
    const auto greatest = [](u32 both) { return warp_max(greater(both, both << 16)) >> 16; };
    scale_ = Codec::scale_for(greatest(largest.bits), greatest(~below_smallest.bits) ^ 0xffff);

    const auto codes = [&](int k) {
      const Half2 both = Half2::of(__byte_perm(noise[2 * k], noise[2 * k + 1], 0x5410));
      return Codec::code(Codec::magnitude(halves[k]), both & Codec::noise_mask(scale_), scale_).bits;
    };
    SCHUSS_UNROLL
    for (int k = 0; k < kItems / 2; k += 2) {
      const u32 signs = __byte_perm(halves[k].bits, halves[k + 1].bits, 0x7531) & 0x80808080U;
      words_.word(2 * k) = __byte_perm(codes(k), codes(k + 1), 0x6420) | (Codec::kHasSign ? signs : 0);
    }
  }

  Fragment<typename Codec::Word, kRun, kWhole> words_;
  Fragment<typename Codec::Extra, kRun, kWhole> extra_;
  u32 scale_ = 0;
};

}  // namespace schuss::cuda
