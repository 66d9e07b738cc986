/// The arithmetic that rules and codecs may use. A lane type V is `float`, as one CUDA thread holds it,
/// or a SIMD vector of floats (lane/vector.h). Beyond these functions it has + - * /, comparisons and ?:,
/// all rounded as IEEE 754 says, so every lane type gives the same bits.
#pragma once

#include "lane/base.h"

namespace schuss::lane {

/// What a lane type has to supply: its integer twins and the operations that have no operator.
template <class V>
struct Traits;

template <class V>
using Bits = typename Traits<V>::Bits;
template <class V>
using Ints = typename Traits<V>::Ints;

template <class To, class From>
SCHUSS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
#ifdef __CUDACC_RTC__
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

/// `x` in every lane. Subtraction, unlike addition, keeps the sign of a zero.
template <class V, class T>
SCHUSS_INLINE V splat(T x) {
  return x - V{};
}

/// The second argument wins where either is NaN.
template <class V>
SCHUSS_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
SCHUSS_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

/// Limits x to [-limit, limit]. NaN stays NaN.
template <class V>
SCHUSS_INLINE V clamp(V x, float limit) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(-limit));
  return x;
#else
  return max(splat<V>(-limit), min(splat<V>(limit), x));
#endif
}

constexpr u32 kSignBit = 0x80000000U;

template <class V>
SCHUSS_INLINE Bits<V> bits(V x) {
  return bit_cast<Bits<V>>(x);
}

template <class V>
SCHUSS_INLINE V abs(V x) {
  return bit_cast<V>(bits(x) & ~kSignBit);
}

#ifdef __CUDACC_RTC__
/// This one costs no instruction.
SCHUSS_INLINE float abs(float x) { return ::fabsf(x); }
#endif

/// 0 for both zeros and for NaN, as in torch.
template <class V>
SCHUSS_INLINE V sign(V x) {
  return abs(x) > 0.0F ? bit_cast<V>((bits(x) & kSignBit) | bits(splat<V>(1.0F))) : V{};
}

template <class V>
SCHUSS_INLINE V sqrt(V x) {
  return Traits<V>::sqrt(x);
}

/// Of a number other than 0, counting from 0.
SCHUSS_INLINE u32 highest_bit(u32 x) {
#ifdef __CUDACC_RTC__
  asm("bfind.u32 %0, %0;" : "+r"(x));
  return x;
#else
  return 31 ^ __builtin_clz(x);
#endif
}

/// Operations on numbers below 2^15 or 2^16, for which vectors of 16-bit lanes have instructions of their
/// own.
template <class H>
struct Halves {
  /// `test` is below 2^15.
  SCHUSS_INLINE static H zero_where_zero(H x, H test) { return test == 0 ? H{} : x; }
  /// a - b, or 0 where that is negative.
  SCHUSS_INLINE static H excess(H a, H b) { return max(a, b) - b; }
};

/// fp16 conversions for hardware without an instruction for them. The fp16 bits lie in the low half.
template <class V>
struct SoftHalf {
  static constexpr u32 kRebias = 112U << 23;

  template <class U>
  SCHUSS_INLINE static V from_half(U half) {
    const U magnitude = half & 0x7fffU;
    // Under the exponent of 0.5, one unit of the mantissa is worth 2^-24, as in an fp16 subnormal.
    const U subnormal = bit_cast<U>(bit_cast<V>(magnitude | 0x3f000000U) - 0.5F);
    const U normal = (magnitude << 13) + kRebias;
    const U wide = magnitude < 0x0400U ? subnormal : magnitude < 0x7c00U ? normal : normal + kRebias;
    return bit_cast<V>(wide | (half & 0x8000U) << 16);
  }

  SCHUSS_INLINE static auto to_half(V x) {
    using U = Bits<V>;
    const U magnitude = bits(abs(x));
    const U subnormal = bits(abs(x) + 0.5F) - 0x3f000000U;
    const U normal = (magnitude - kRebias + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    const U rounded = magnitude < 0x38800000U ? subnormal : min(normal, splat<U>(0x7c00U));
    return U((magnitude > 0x7f800000U ? splat<U>(0x7e00U) : rounded) | (bits(x) & kSignBit) >> 16);
  }
};

template <>
struct Traits<float> : SoftHalf<float> {
  using Bits = u32;
  using Ints = i32;
  SCHUSS_INLINE static float sqrt(float x) { return ::sqrtf(x); }
#ifdef __CUDACC_RTC__
  SCHUSS_INLINE static float from_half(u32 half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(half)));
    return x;
  }
  SCHUSS_INLINE static u32 to_half(float x) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
  }
#endif
};

}  // namespace schuss::lane
