#include "formats/formats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "schuss/convert.h"

namespace schuss::formats {
namespace {

using Limits = std::numeric_limits<float>;
using Values = std::vector<float>;

constexpr float kLargestBf16 = 0x1.fep127F;
constexpr u32 kExtremeNoise[] = {0, 1U << 31, ~0U};

/// Through the types that memory holds, so that bits which do not fit there are lost.
template <class Codec>
float stored(float x, u32 noise = 0, u32 scale = 0) {
  const Coded<float> coded = Codec::encode(x, noise, scale);
  using Word = typename Codec::Word;
  using Extra = typename Codec::Extra;
  return Codec::template decode<float>({Word(coded.word), u32(Extra(coded.extra))}, scale);
}

template <class Codec>
u32 scale_of(const Values& block) {
  u32 largest = 0;
  u32 smallest = ~0U;
  for (const float x : block) {
    largest = std::max(largest, lane::bits(std::abs(x)));
    smallest = std::min(smallest, lane::bits(std::abs(x)) - 1);
  }
  return Codec::scale_for(largest, smallest);
}

template <class Codec>
Values stored_block(Values block, u32 noise) {
  const u32 scale = scale_of<Codec>(block);
  for (float& x : block) x = stored<Codec>(x, noise, scale);
  return block;
}

/// Positive values spread evenly over the `octaves` below 2^top.
Values spread(std::mt19937& random, int count, int top, int octaves) {
  Values values(count);
  for (float& x : values) x = float(std::exp2(top - octaves * (double(random()) + 1e3) / 0x1.01p32));
  return values;
}

/// Zeros, denormals, and both signs of every magnitude that bf16 reaches.
Values all_magnitudes() {
  std::mt19937 random(1);
  Values values = spread(random, 20000, 127, 276);
  values.insert(values.end(), {0.0F, Limits::denorm_min(), Limits::min(), 1.0F, 0x1.01p0F, kLargestBf16});
  for (const float x : Values(values)) values.push_back(-x);
  return values;
}

/// The gap between neighbours with this many mantissa bits, around x.
double gap(float x, int bits, int least_exponent = -126) {
  return std::ldexp(1.0, std::max(x == 0 ? least_exponent : std::ilogb(x), least_exponent) - bits);
}

template <class Codec>
class EveryCodec : public testing::Test {};
using Codecs = testing::Types<Fp32, Bf16, Fp16, StochasticBf16, Split<i16>, Split<i8>, Master<Bf16>,
                              Master<Fp16>, Int8<true>, Int8<false>>;
TYPED_TEST_SUITE(EveryCodec, Codecs);

template <class Codec>
float stored_alone(float x, u32 noise) {
  if constexpr (Codec::kBlocked) return stored_block<Codec>({x}, noise)[0];
  return stored<Codec>(x, noise);
}

TYPED_TEST(EveryCodec, MemoryFullOfZerosIsZero) {
  EXPECT_EQ(lane::bits(TypeParam::template decode<float>({0, 0}, 0)), 0U);
}

TYPED_TEST(EveryCodec, ZeroInfinityAndNanStayWhatTheyAre) {
  for (const u32 noise : kExtremeNoise) {
    EXPECT_EQ(lane::bits(stored_alone<TypeParam>(0.0F, noise)), 0U);
    EXPECT_EQ(stored_alone<TypeParam>(Limits::infinity(), noise), Limits::infinity());
    for (const u32 nan : {0x7fc00000U, 0x7fffffffU, 0xffffffffU}) {
      EXPECT_TRUE(std::isnan(stored_alone<TypeParam>(bit_cast<float>(nan), noise)));
    }
  }
}

TYPED_TEST(EveryCodec, AStoredValueIsNeverRoundedAgain) {
  for (const float x : all_magnitudes()) {
    const float once = stored_alone<TypeParam>(x, 12345);
    for (const u32 noise : kExtremeNoise) ASSERT_EQ(stored_alone<TypeParam>(once, noise), once) << x;
  }
}

TEST(Formats, WholeMastersKeepEveryBit) {
  for (const float x : all_magnitudes()) {
    ASSERT_EQ(lane::bits(stored<Split<i16>>(x)), lane::bits(x));
    ASSERT_EQ(lane::bits(stored<Master<Bf16>>(x)), lane::bits(x));
    ASSERT_EQ(lane::bits(stored<Master<Fp16>>(x)), lane::bits(x));
  }
}

TEST(Formats, RoundingToNearestErrsByHalfAGapAtMost) {
  for (const float x : all_magnitudes()) {
    ASSERT_LE(std::abs(double{stored<Bf16>(x)} - x), gap(x, 7) / 2) << x;
    ASSERT_LE(std::abs(double{stored<Split<i8>>(x)} - x), gap(x, 15) / 2) << x;
    const float half = stored<Fp16>(x);
    ASSERT_TRUE(std::abs(x) < 65520 ? std::abs(double{half} - x) <= gap(x, 10, -14) / 2 : std::isinf(half))
        << x;
  }
}

TEST(Formats, StochasticRoundingPicksANeighbourAndNeverOverflows) {
  for (const float x : all_magnitudes()) {
    const double down = stored<StochasticBf16>(x, 0);
    const double up = stored<StochasticBf16>(x, ~0U);
    ASSERT_TRUE(std::abs(down) <= std::abs(x) && std::abs(x) <= std::abs(up)) << x;
    ASSERT_LE(std::abs(up - down), gap(x, 7)) << x;
  }
  EXPECT_EQ(stored<StochasticBf16>(Limits::max(), ~0U), kLargestBf16);
  EXPECT_EQ(stored_alone<Int8<true>>(-Limits::max(), ~0U), -kLargestBf16);
  EXPECT_EQ(stored_alone<Int8<false>>(Limits::max(), ~0U), kLargestBf16);
}

template <class Codec>
void expect_unbiased(u32 scale, int bits) {
  constexpr int kDraws = 1 << 14;
  std::mt19937 random(2);
  for (const float x : spread(random, 4, 0, 8)) {
    for (int plane = 0; plane < 4; ++plane) {
      double over_steps = 0;
      double over_positions = 0;
      for (u32 i = 0; i < kDraws; ++i) {
        over_steps += stored<Codec>(x, noise_for(plane, scramble(noise_key(0, 0, i))), scale);
        over_positions += stored<Codec>(x, noise_for(plane, scramble(noise_key(0, 0, 1) + i)), scale);
      }
      // Five standard errors of a choice between two neighbours.
      const double bound = 5 * gap(x, bits) / 2 / std::sqrt(kDraws);
      EXPECT_NEAR(over_steps / kDraws, x, bound);
      EXPECT_NEAR(over_positions / kDraws, x, bound);
    }
  }
}

TEST(Formats, StochasticRoundingIsRightOnAverage) {
  expect_unbiased<StochasticBf16>(0, 7);
  expect_unbiased<Int8<true>>(scale_of<Int8<true>>({1, 0x1p-9F}), 3);
  expect_unbiased<Int8<false>>(scale_of<Int8<false>>({1, 0x1p-9F}), 4);
}

template <class Codec>
void expect_precision(int octaves, int bits, float sign) {
  std::mt19937 random(3);
  for (const int top : {-140, -120, -20, 0, 127}) {
    for (const int count : {1, 7, kBlock}) {
      Values block = spread(random, count, top, octaves);
      for (int i = 0; i < count; i += 2) block[i] *= sign;
      block[count / 2] = count > 1 ? 0 : block[0];
      for (const u32 noise : kExtremeNoise) {
        const Values result = stored_block<Codec>(block, noise);
        for (int i = 0; i < count; ++i) {
          ASSERT_LE(std::abs(double{result[i]} - block[i]), block[i] == 0 ? 0 : gap(block[i], bits))
              << block[i] << " among " << count << " below 2^" << top;
        }
      }
    }
  }
}

TEST(Int8, SmallValuesAreAsPreciseAsLargeOnesFromDenormalsToHugeValues) {
  expect_precision<Int8<true>>(15, 3, -1);
  expect_precision<Int8<true>>(3, 5, -1);
  expect_precision<Int8<false>>(31, 3, 1);
  expect_precision<Int8<false>>(1, 7, 1);
}

TEST(Int8, BesideAnOutlierNoUpdateGrows) {
  std::mt19937 random(4);
  for (const float outlier : {1e2F, 1e5F, 1e10F, 1e19F}) {
    Values first = spread(random, kBlock, 0, 20);
    first[17] = -outlier;
    Values second = first;
    for (float& x : second) x *= x;
    for (const u32 noise : kExtremeNoise) {
      const Values m = stored_block<Int8<true>>(first, noise);
      const Values v = stored_block<Int8<false>>(second, ~noise);
      EXPECT_NEAR(m[17] / outlier, -1, 0.125);
      // Each quotient was 1, and each moment may be one code off.
      for (int i = 0; i < kBlock; ++i)
        ASSERT_LE(std::abs(m[i]) / std::sqrt(v[i]), 1.125 / std::sqrt(8.0 / 9));
    }
  }
}

TEST(Convert, RefusesTensorsThatDoNotFitEachOther) {
  Values wide(600);
  std::vector<u8> codes(600);
  std::vector<u32> scales(4);
  const Options adam = {{"rule", "adam"}};
  const StoredField from = {{wide.data(), {2, 300}}};
  const TensorView narrow = {codes.data(), {2, 300}, DType::uint8};
  const auto with_scales = [&](const Shape& shape) {
    return StoredField{narrow, TensorView{scales.data(), shape, DType::int32}};
  };
  EXPECT_NO_THROW(convert_field(adam, "exp_avg", from, with_scales({2, 2})));
  EXPECT_THROW(convert_field(adam, "exp_avg", from, with_scales({2, 1})), Error);
  EXPECT_THROW(convert_field(adam, "exp_avg", from, {narrow}), Error);
  EXPECT_THROW(convert_field(adam, "hessian", from, with_scales({2, 2})), Error);
  EXPECT_THROW(convert_master(from.values, from.values, from.values), Error);
}

}  // namespace
}  // namespace schuss::formats
