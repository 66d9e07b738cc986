/// The transcendental functions against the C library's in double, and the vector's bits against a float's.
#include "lane/math.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "lane/vector.h"

namespace schuss {
namespace {

using Limits = std::numeric_limits<float>;

std::vector<float> special_values() {
  std::vector<float> values = {Limits::quiet_NaN()};
  for (const float x : {0.0F, Limits::denorm_min(), Limits::min(), 0.5F, 1.0F, 2.0F, 3.0F, 88.7F, 88.8F,
                        103.0F, 0x1p23F + 1, 0x1p24F, Limits::max(), Limits::infinity()}) {
    values.insert(values.end(), {x, -x});
  }
  return values;
}

/// Half of them are spread over all exponents, and half lie within `range`.
std::vector<float> random_values(unsigned seed, float range) {
  std::mt19937 random(seed);
  std::vector<float> values;
  for (int i = 0; i < 10000; ++i) {
    values.push_back(lane::bit_cast<float>(u32(random())));
    values.push_back(std::uniform_real_distribution(-range, range)(random));
  }
  return values;
}

template <class Ours>
void expect_close(Ours ours, float x, float y, double exact, double ulps) {
  const float actual = ours(x, y);
  const auto rounded = float(std::abs(exact) > Limits::max() ? exact * HUGE_VAL * std::abs(exact) : exact);
  if (std::isnan(exact)) {
    EXPECT_TRUE(std::isnan(actual)) << x << ", " << y;
    return;
  }
  const lane::Floats vector = ours(lane::splat<lane::Floats>(x), lane::splat<lane::Floats>(y));
  EXPECT_EQ(lane::bits(float(vector[1])), lane::bits(actual)) << x << ", " << y;
  EXPECT_EQ(std::signbit(actual), std::signbit(exact)) << x << ", " << y;
  if (actual == rounded) return;
  const double unit = std::max<double>(std::ldexp(1.0, std::ilogb(exact) - 23), Limits::denorm_min());
  EXPECT_LE(std::abs(actual - exact), ulps * unit) << x << ", " << y;
}

template <class Ours>
void expect_like(Ours ours, double (*exact)(double)) {
  for (const std::vector<float>& values : {special_values(), random_values(0, 2), random_values(1, 100)}) {
    for (const float x : values) expect_close([&](auto v, auto) { return ours(v); }, x, 0, exact(x), 3);
  }
}

TEST(LaneMath, FunctionsOfOneArgumentAreWithinThreeUnits) {
  expect_like([](auto x) { return lane::exp(x); }, std::exp);
  expect_like([](auto x) { return lane::expm1(x); }, std::expm1);
  expect_like([](auto x) { return lane::log(x); }, std::log);
  expect_like([](auto x) { return lane::log1p(x); }, std::log1p);
  expect_like([](auto x) { return lane::tanh(x); }, std::tanh);
}

TEST(LaneMath, PowAndAtan2AreWithinAFewUnits) {
  const auto check = [](float x, float y) {
    const double power = std::pow(double(x), double(y));
    const double angle = std::atan2(double(x), double(y));
    expect_close([](auto a, auto b) { return lane::pow(a, b); }, x, y, power,
                 3 + std::min(std::abs(y), 200.0F));
    expect_close([](auto a, auto b) { return lane::atan2(a, b); }, x, y, angle, 4);
  };
  for (const float x : special_values()) {
    for (const float y : special_values()) check(x, y);
  }
  const std::vector<float> xs = random_values(2, 4);
  const std::vector<float> ys = random_values(3, 4);
  for (std::size_t i = 1; i < xs.size(); ++i) {
    check(xs[i], ys[i]);
    check(xs[i], ys[i - 1]);
  }
}

}  // namespace
}  // namespace schuss
