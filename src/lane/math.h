/// Transcendental functions of a lane. They are built from its arithmetic alone, so they give the same bits
/// on every device, which no math library does. Each is within a few units in the last place, and treats
/// zeros, infinities and NaN as C does.
#pragma once

#include "lane/lane.h"

namespace schuss::lane {

/// NaN if either is, as in torch.
template <class V>
SCHUSS_INLINE V maximum(V a, V b) {
  return a != a ? a : max(a, b);  // NOLINT(misc-redundant-expression)
}

template <class V>
SCHUSS_INLINE V minimum(V a, V b) {
  return a != a ? a : min(a, b);  // NOLINT(misc-redundant-expression)
}

namespace detail {

constexpr u32 kInfinity = 0x7f800000U, kNan = 0x7fc00000U;
constexpr float kLog2E = 1.442695041F, kLn2 = 0.6931471806F;
/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375F, kLn2Low = -2.121944401e-4F;
/// Adding this rounds a number below 2^22 to a whole one, which then lies in the low bits.
constexpr float kRounder = 0x1.8p23F;
constexpr u32 kRounderBits = 0x4b400000U;

template <class V>
SCHUSS_INLINE V from_bits(u32 word) {
  return bit_cast<V>(splat<Bits<V>>(word));
}

template <class V>
SCHUSS_INLINE V with_sign_of(V magnitude, V x) {
  return bit_cast<V>(bits(magnitude) | (bits(x) & kSignBit));
}

/// first + x (second + x (...))
template <class V, class... Rest>
SCHUSS_INLINE V polynomial(V x, float first, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return splat<V>(first);
  } else {
    return first + x * polynomial(x, rest...);
  }
}

template <class V>
SCHUSS_INLINE V round(V x) {
  return (x + kRounder) - kRounder;
}

/// For a whole n of at most 250 in magnitude. Two factors reach the subnormals and infinity.
template <class V>
SCHUSS_INLINE V times_power_of_two(V x, V n) {
  const Bits<V> both = bits(V(n + kRounder)) - (kRounderBits - 2 * 127);
  const Bits<V> first = both >> 1;
  return x * bit_cast<V>(first << 23) * bit_cast<V>((both - first) << 23);
}

/// e^r - 1 for |r| up to ln 2 / 2, by its Taylor series.
template <class V>
SCHUSS_INLINE V small_expm1(V r) {
  return r + r * r * polynomial(r, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040);
}

/// e^x = 2^exponent (1 + rest), and ln x = exponent ln 2 + rest.
template <class V>
struct Parts {
  V exponent, rest;
};

template <class V>
SCHUSS_INLINE Parts<V> exp_parts(V x) {
  x = clamp(x, 105);
  const V n = round(V(x * kLog2E));
  return {n, small_expm1(V(x - n * kLn2High - n * kLn2Low))};
}

/// For zero, infinity and what has no logarithm, `rest` is the result.
template <class V>
SCHUSS_INLINE Parts<V> log_parts(V x) {
  constexpr u32 kRootOfHalf = 0x3f3504f3U;
  // The mantissa m is brought between the roots of 1/2 and 2, where ln m = 2 atanh((m - 1) / (m + 1)).
  const Bits<V> shifted = bits(V(x < 0x1p-126F ? x * 0x1p24F : x)) + (0x3f800000U - kRootOfHalf);
  const V biased = bit_cast<V>((shifted >> 23) + kRounderBits) - kRounder;
  const V f = bit_cast<V>((shifted & 0x007fffffU) + kRootOfHalf) - 1.0F;
  const V s = f / (2.0F + f);
  const V rest = f - s * (f - s * s * polynomial(V(s * s), 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9));
  const V infinity = from_bits<V>(kInfinity);
  const V of_others = x == 0.0F ? -infinity : from_bits<V>(kNan);
  return {x < 0x1p-126F ? biased - 151.0F : biased - 127.0F,
          x > 0.0F ? (x < infinity ? rest : x) : of_others};
}

/// Of a number that is not negative.
template <class V>
SCHUSS_INLINE V whole_part(V x) {
  return x < 0x1p23F ? (x + 0x1p23F) - 0x1p23F : x;
}

}  // namespace detail

template <class V>
SCHUSS_INLINE V exp(V x) {
  const auto [exponent, rest] = detail::exp_parts(x);
  return detail::times_power_of_two(V(1.0F + rest), exponent);
}

template <class V>
SCHUSS_INLINE V expm1(V x) {
  const auto [exponent, rest] = detail::exp_parts(x);
  const V one_scaled = detail::times_power_of_two(splat<V>(1.0F), V(-max(splat<V>(-30.0F), exponent)));
  const V result = detail::times_power_of_two(V(rest + (1.0F - one_scaled)), max(splat<V>(-30.0F), exponent));
  return x == 0.0F ? x : result;
}

template <class V>
SCHUSS_INLINE V tanh(V x) {
  const V e = expm1(V(2.0F * min(splat<V>(10.0F), abs(x))));
  return detail::with_sign_of(V(e / (e + 2.0F)), x);
}

template <class V>
SCHUSS_INLINE V log(V x) {
  const auto [exponent, rest] = detail::log_parts(x);
  return exponent * detail::kLn2High + (rest + exponent * detail::kLn2Low);
}

/// The quotient makes up for the rounding of 1 + x.
template <class V>
SCHUSS_INLINE V log1p(V x) {
  const V sum = 1.0F + x;
  return sum == 1.0F ? x : log(sum) * (sum < 0x1p30F ? x / (sum - 1.0F) : splat<V>(1.0F));
}

/// Its error grows with |y|, by about a unit in the last place for each 1.
template <class V>
SCHUSS_INLINE V pow(V x, V y) {
  using namespace detail;
  const V one = splat<V>(1.0F);
  const auto [exponent, rest] = log_parts(abs(x));
  const V fraction = rest * kLog2E;
  const V estimate = y * (exponent + fraction);
  const V n = round(clamp(estimate, 200));
  // The upper half of y's bits times the exponent is exact, and so is taking n from that.
  const V high = bit_cast<V>(bits(y) & 0xfffff000U);
  const V left = (high * exponent - n) + ((y - high) * exponent + y * fraction);
  const V mantissa = abs(estimate) > 200.0F ? one : 1.0F + small_expm1(V(left * kLn2));
  const V magnitude = abs(x) == 1.0F ? (y == y ? one : y) : times_power_of_two(mantissa, n);  // NOLINT

  const V half = 0.5F * abs(y);
  const V if_whole = whole_part(half) == half ? magnitude : with_sign_of(magnitude, x);
  const V finite_x = abs(x) < from_bits<V>(kInfinity) ? x : V{};
  const V otherwise = finite_x < 0.0F ? from_bits<V>(kNan) : magnitude;
  const V result = whole_part(abs(y)) == abs(y) ? if_whole : otherwise;
  return y == 0.0F ? one : (x == 1.0F ? one : result);
}

template <class V>
SCHUSS_INLINE V atan2(V y, V x) {
  constexpr float kQuarterPi = 0.7853981634F, kTanOfEighthPi = 0.4142135624F;
  const V ratio = minimum(abs(x), abs(y)) / maximum(abs(x), abs(y));
  // Two zeros or two infinities have no quotient.
  const V a = abs(x) == abs(y) ? (x == 0.0F ? V{} : splat<V>(1.0F)) : ratio;
  const V t = a > kTanOfEighthPi ? (a - 1.0F) / (a + 1.0F) : a;
  const V series = detail::polynomial(V(t * t), -1.0F / 3, 1.0F / 5, -1.0F / 7, 1.0F / 9, -1.0F / 11,
                                      1.0F / 13, -1.0F / 15, 1.0F / 17);
  V angle = t + t * (t * t) * series;
  angle = a > kTanOfEighthPi ? kQuarterPi + angle : angle;
  angle = abs(y) > abs(x) ? 2 * kQuarterPi - angle : angle;
  angle = (bits(x) & kSignBit) != 0U ? 4 * kQuarterPi - angle : angle;
  return detail::with_sign_of(abs(angle), y);
}

}  // namespace schuss::lane
