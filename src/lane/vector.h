/// The widest SIMD vector of the instruction set that this translation unit is built for.
///
/// The types are the compiler's own vectors. Intrinsics appear only where it has no operator (square
/// roots) or widens and narrows badly.
#pragma once

#include "lane/lane.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace schuss::lane {
namespace {  // These names mean something else in each build.

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Words = u32 __attribute__((vector_size(4 * kWidth)));
using SignedWords = i32 __attribute__((vector_size(4 * kWidth)));
using Doubles = double __attribute__((vector_size(4 * kWidth)));

template <class T>
SCHUSS_INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
SCHUSS_INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

template <class T, int kCount = kWidth>
struct Packed {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));  // NOLINT: GCC needs a typedef here.
};

/// One vector's worth of integers, each widened to 32 bits according to its own signedness.
template <class T>
SCHUSS_INLINE Words load(const T* from) {
  [[maybe_unused]] constexpr bool kSigned = T(-1) < T(0);
  if constexpr (sizeof(T) == 4) {
    return read<Words>(from);
#if defined(__AVX512F__)
  } else if constexpr (sizeof(T) == 2) {
    const auto x = read<__m256i>(from);
    return Words(kSigned ? _mm512_cvtepi16_epi32(x) : _mm512_cvtepu16_epi32(x));
  } else {
    const auto x = read<__m128i>(from);
    return Words(kSigned ? _mm512_cvtepi8_epi32(x) : _mm512_cvtepu8_epi32(x));
#elif defined(__AVX2__)
  } else if constexpr (sizeof(T) == 2) {
    const auto x = read<__m128i>(from);
    return Words(kSigned ? _mm256_cvtepi16_epi32(x) : _mm256_cvtepu16_epi32(x));
  } else {
    const __m128i x = _mm_loadu_si64(from);
    return Words(kSigned ? _mm256_cvtepi8_epi32(x) : _mm256_cvtepu8_epi32(x));
#else
  } else {
    return Words(__builtin_convertvector(read<typename Packed<T>::Type>(from), SignedWords));
#endif
  }
}

/// Stores the low bits of each lane.
template <class T>
SCHUSS_INLINE void store(T* to, Words x) {
  if constexpr (sizeof(T) == 4) {
    write(to, x);
#if defined(__AVX2__) && !defined(__AVX512F__)
  } else if constexpr (sizeof(T) == 2) {
    const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi64x(0x0d0c090805040100));
    write(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0b1000)));
  } else {
    const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(to,
                    _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
  } else {
    write(to, __builtin_convertvector(x, typename Packed<T>::Type));
#endif
  }
}

/// Stores four vectors in a row. An unsigned T must be able to hold every lane.
template <class T>
SCHUSS_INLINE void store(T* to, Words a, Words b, Words c, Words d) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(T) < 4) {
    constexpr u32 kMask = T(-1) < T(0) ? ~0U >> (32 - 8 * sizeof(T)) : ~0U;
    const __m256i low = _mm256_packus_epi32(__m256i(a & kMask), __m256i(b & kMask));
    const __m256i high = _mm256_packus_epi32(__m256i(c & kMask), __m256i(d & kMask));
    if constexpr (sizeof(T) == 1) {
      const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
      write(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order));
    } else {
      write(to, _mm256_permute4x64_epi64(low, 0b11011000));
      write(to + 2 * kWidth, _mm256_permute4x64_epi64(high, 0b11011000));
    }
    return;
  }
#endif
  store(to, a);
  store(to + kWidth, b);
  store(to + 2 * kWidth, c);
  store(to + 3 * kWidth, d);
}

/// The largest lane.
SCHUSS_INLINE u32 greatest(Words x) {
  using Four = u32 __attribute__((vector_size(16)));
  Four parts[kWidth / 4];
  __builtin_memcpy(parts, &x, sizeof x);
  Four four = parts[0];
  for (const Four& part : parts) four = max(four, part);
  four = max(four, Four{four[2], four[3], four[0], four[1]});
  return max(four[0], four[1]);
}

/// A vector of floats as doubles.
struct Wide {
  Doubles low, high;
};

SCHUSS_INLINE Wide widen(Floats x) {
#if defined(__AVX512F__)
  return {_mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 0)), _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtps_pd(_mm256_extractf128_ps(x, 0)), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))};
#else
  return {Doubles{x[0], x[1]}, Doubles{x[2], x[3]}};
#endif
}

/// The same from memory, where the halves need no shuffle to part them.
SCHUSS_INLINE Wide load_wide(const u32* from) {
#if defined(__AVX512F__)
  return {_mm512_cvtps_pd(read<__m256>(from)), _mm512_cvtps_pd(read<__m256>(from + kWidth / 2))};
#elif defined(__AVX2__)
  return {_mm256_cvtps_pd(read<__m128>(from)), _mm256_cvtps_pd(read<__m128>(from + kWidth / 2))};
#else
  return widen(read<Floats>(from));
#endif
}

/// The same from bf16.
SCHUSS_INLINE Wide load_wide(const u16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto x = read<__m128i>(from);
  return {_mm256_cvtps_pd(__m128(_mm_unpacklo_epi16(__m128i{}, x))),
          _mm256_cvtps_pd(__m128(_mm_unpackhi_epi16(__m128i{}, x)))};
#else
  return widen(Floats(load(from) << 16));
#endif
}

/// sum + x * x, where x came from floats. Such a square is exact, so fusing changes no bit.
SCHUSS_INLINE Doubles add_square(Doubles sum, Doubles x) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(x, x, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(x, x, sum);
#else
  return sum + x * x;
#endif
}

}  // namespace

template <>
struct Traits<Floats> : SoftHalf<Floats> {
  using Bits = Words;
  using Ints = SignedWords;
#if defined(__AVX512F__)
  SCHUSS_INLINE static Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
  SCHUSS_INLINE static Floats from_half(Words half) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(half)));
  }
  SCHUSS_INLINE static Words to_half(Floats x) {
    return Words(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
  }
#elif defined(__AVX2__)
  SCHUSS_INLINE static Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
  SCHUSS_INLINE static Floats from_half(Words half) {
    const auto wide = __m256i(half);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
  }
  SCHUSS_INLINE static Words to_half(Floats x) {
    return Words(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
  }
#elif defined(__SSE2__)
  SCHUSS_INLINE static Floats sqrt(Floats x) { return _mm_sqrt_ps(x); }
#elif defined(__aarch64__)
  SCHUSS_INLINE static Floats sqrt(Floats x) { return vsqrtq_f32(x); }
#else
  SCHUSS_INLINE static Floats sqrt(Floats x) {
    return Floats{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
  }
#endif
};

}  // namespace schuss::lane
