/// Vectors of 16-bit lanes, which hold the upper or the lower halves of two vectors of floats.
#pragma once

#include "lane/vector.h"

namespace schuss::lane {
namespace {  // These names mean something else in each build.

constexpr int kShorts = 2 * kWidth;
using Shorts = u16 __attribute__((vector_size(4 * kWidth)));
using SignedShorts = i16 __attribute__((vector_size(4 * kWidth)));
using Bytes = u8 __attribute__((vector_size(4 * kWidth)));

/// One vector's worth of integers, each widened to 16 bits according to its own signedness.
template <class T>
SCHUSS_INLINE Shorts load_shorts(const T* from) {
  [[maybe_unused]] constexpr bool kSigned = T(-1) < T(0);
  if constexpr (sizeof(T) == 2) {
    return read<Shorts>(from);
  } else {
#if defined(__AVX512F__)
    const auto x = read<__m256i>(from);
    return Shorts(kSigned ? _mm512_cvtepi8_epi16(x) : _mm512_cvtepu8_epi16(x));
#elif defined(__AVX2__)
    const auto x = read<__m128i>(from);
    return Shorts(kSigned ? _mm256_cvtepi8_epi16(x) : _mm256_cvtepu8_epi16(x));
#else
    return Shorts(__builtin_convertvector(read<typename Packed<T, kShorts>::Type>(from), SignedShorts));
#endif
  }
}

/// Two vectors as bytes, in the order that `store_bytes` expects. With `kSigns` only a byte's top bit counts,
/// which is its lane's. Otherwise the lanes must be below 256.
template <bool kSigns = false>
SCHUSS_INLINE Bytes pack(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  const auto x = __m512i(a), y = __m512i(b);
  return Bytes(kSigns ? _mm512_packs_epi16(x, y) : _mm512_packus_epi16(x, y));
#elif defined(__AVX2__)
  const auto x = __m256i(a), y = __m256i(b);
  return Bytes(kSigns ? _mm256_packs_epi16(x, y) : _mm256_packus_epi16(x, y));
#else
  using Eight = Packed<u8, kShorts>::Type;
  const Eight both[] = {__builtin_convertvector(a >> 8 * kSigns, Eight),
                        __builtin_convertvector(b >> 8 * kSigns, Eight)};
  return read<Bytes>(both);
#endif
}

SCHUSS_INLINE void store_bytes(void* to, Bytes packed) {
#if defined(__AVX512F__)
  write(to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), __m512i(packed)));
#elif defined(__AVX2__)
  write(to, _mm256_permute4x64_epi64(__m256i(packed), 0b11011000));
#else
  write(to, packed);
#endif
}

SCHUSS_INLINE u32 least(Shorts x) {
  using Eight = u16 __attribute__((vector_size(16)));
  Eight parts[kShorts / 8];
  __builtin_memcpy(parts, &x, sizeof x);
  Eight eight = parts[0];
  for (const Eight& part : parts) eight = min(eight, part);
#if defined(__AVX2__)
  return Eight(_mm_minpos_epu16(__m128i(eight)))[0];
#else
  u16 result = eight[0];
  for (int i = 1; i < 8; ++i) result = lesser<u16>(result, eight[i]);
  return result;
#endif
}

/// As many 32-bit lanes as Shorts has. `InOrder` and `EvenOdd` are the two ways to deal them out.
struct Pair {
  Words a, b;
};

/// `a` has the first lanes and `b` the others, as floats lie in memory.
struct InOrder {
  static constexpr int index(int vector, int lane) { return vector * kWidth + lane; }

  SCHUSS_INLINE static Pair from_upper(Shorts x) {
#if defined(__AVX512F__)
    const __m512i y = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), __m512i(x));
    return {Words(_mm512_unpacklo_epi16(__m512i{}, y)), Words(_mm512_unpackhi_epi16(__m512i{}, y))};
#elif defined(__AVX2__)
    const __m256i y = _mm256_permute4x64_epi64(__m256i(x), 0b11011000);
    return {Words(_mm256_unpacklo_epi16(__m256i{}, y)), Words(_mm256_unpackhi_epi16(__m256i{}, y))};
#else
    return {Words{x[0], x[1], x[2], x[3]} << 16, Words{x[4], x[5], x[6], x[7]} << 16};
#endif
  }

  SCHUSS_INLINE static Shorts upper(Pair x) {
#if defined(__AVX512F__)
    const __m512i y = _mm512_packus_epi32(__m512i(x.a >> 16), __m512i(x.b >> 16));
    return Shorts(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), y));
#elif defined(__AVX2__)
    const __m256i y = _mm256_packus_epi32(__m256i(x.a >> 16), __m256i(x.b >> 16));
    return Shorts(_mm256_permute4x64_epi64(y, 0b11011000));
#else
    const auto a = Shorts(x.a), b = Shorts(x.b);
    return Shorts{a[1], a[3], a[5], a[7], b[1], b[3], b[5], b[7]};
#endif
  }
};

/// `a` has the even lanes and `b` the odd ones. No value leaves its 32 bits, so this needs no shuffles.
struct EvenOdd {
  static constexpr int index(int vector, int lane) { return 2 * lane + vector; }

  SCHUSS_INLINE static Pair from_upper(Shorts x) { return {Words(x) << 16, Words(x) & 0xffff0000U}; }
  SCHUSS_INLINE static Pair from_halves(Shorts upper, Shorts lower) {
    return {Words(blend(Words(lower), Words(upper) << 16)), Words(blend(Words(lower) >> 16, Words(upper)))};
  }
  SCHUSS_INLINE static Shorts upper(Pair x) { return blend(x.a >> 16, x.b); }
  SCHUSS_INLINE static Shorts lower(Pair x) { return blend(x.a, x.b << 16); }

 private:
  SCHUSS_INLINE static Shorts blend(Words lower, Words upper) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return Shorts(_mm256_blend_epi16(__m256i(lower), __m256i(upper), 0b10101010));
#else
    return Shorts((lower & 0xffffU) | (upper & 0xffff0000U));
#endif
  }
};

}  // namespace

#if defined(__AVX2__)
template <>
struct Halves<Shorts> {
#if defined(__AVX512F__)
  SCHUSS_INLINE static Shorts zero_where_zero(Shorts x, Shorts test) { return test == 0 ? Shorts{} : x; }
  SCHUSS_INLINE static Shorts excess(Shorts a, Shorts b) {
    return Shorts(_mm512_subs_epu16(__m512i(a), __m512i(b)));
  }
#else
  SCHUSS_INLINE static Shorts zero_where_zero(Shorts x, Shorts test) {
    return Shorts(_mm256_sign_epi16(__m256i(x), __m256i(test)));
  }
  SCHUSS_INLINE static Shorts excess(Shorts a, Shorts b) {
    return Shorts(_mm256_subs_epu16(__m256i(a), __m256i(b)));
  }
#endif
};
#endif

}  // namespace schuss::lane
