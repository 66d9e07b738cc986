/// Moves a tile between its stored form and fp32. Part of kernels.cpp.
#pragma once

#include "cpu/streams.h"

namespace schuss::cpu {
namespace {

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
struct CodecLoops {
  void (*decode)(const Plane&, const Tile&, int, float*);
  void (*encode)(const Plane&, const Tile&, int, const float*, const u16*);
  bool noisy;

  static CodecLoops of(formats::Format format) {
    CodecLoops loops = {};
    formats::All::at(format, [&]<class Codec>(Codec) {
      if constexpr (Codec::kBlocked) {
        loops = {cpu::decode<Codec>, encode_block<Codec>, Codec::kNoisy};
      } else {
        loops = {cpu::decode<Codec>, cpu::encode<Codec>, Codec::kNoisy};
      }
    });
    return loops;
  }
};

}  // namespace
}  // namespace schuss::cpu
