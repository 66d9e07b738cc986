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
constexpr u32 kExtremeNoise[] = {0, 0x8000, 0xffff};

/// Through the types that memory holds, so that bits which do not fit there are lost.
template <class Codec>
float stored(float x, u32 noise = 0, u32 scale = 0) {
  Coded<float> coded = {};
  if constexpr (Codec::kBlocked) {
    coded.word = Codec::encode(Codec::Half::encode(x, noise).word, noise, scale);
  } else {
    coded = Codec::encode(x, noise);
  }
  using Word = typename Codec::Word;
  using Extra = typename Codec::Extra;
  return Codec::template decode<float>({u32(Word(coded.word)), u32(Extra(coded.extra))}, scale);
}

template <class Codec>
u32 scale_of(const Values& block, u32 noise = 0) {
  u32 largest = 0;
  u32 below_smallest = ~0U;
  for (const float x : block) {
    const u32 half = Codec::Half::encode(std::abs(x), noise).word;
    largest = std::max(largest, half);
    below_smallest = std::min(below_smallest, half - 1);
  }
  return Codec::scale_for(largest, below_smallest);
}

template <class Codec>
Values stored_block(Values block, u32 noise) {
  const u32 scale = scale_of<Codec>(block, noise);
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
    const double up = stored<StochasticBf16>(x, 0xffff);
    ASSERT_TRUE(std::abs(down) <= std::abs(x) && std::abs(x) <= std::abs(up)) << x;
    ASSERT_LE(std::abs(up - down), gap(x, 7)) << x;
  }
  EXPECT_EQ(stored<StochasticBf16>(Limits::max(), 0xffff), kLargestBf16);
  EXPECT_EQ(stored_alone<Int8<true>>(-Limits::max(), 0xffff), -kLargestBf16);
  EXPECT_EQ(stored_alone<Int8<false>>(Limits::max(), 0xffff), kLargestBf16);
}

u32 noise_at(u32 step, u32 position) {
  return Noise::from_counter(Noise::of(noise_key(0, 0, step)).counter(position));
}

template <class Codec>
void expect_unbiased(u32 scale, int bits) {
  constexpr int kDraws = 1 << 14;
  std::mt19937 random(2);
  for (const float x : spread(random, 4, 0, 8)) {
    for (const u32 other : {0, 1, 2, 1 << 20}) {
      double over_steps = 0;
      double over_positions = 0;
      for (u32 i = 0; i < kDraws; ++i) {
        over_steps += stored<Codec>(x, noise_at(i, other), scale);
        over_positions += stored<Codec>(x, noise_at(other + i / 256, i), scale);
      }
      // Five standard errors of a choice between two neighbours.
      const double bound = 5 * gap(x, bits) / 2 / std::sqrt(kDraws);
      EXPECT_NEAR(over_steps / kDraws, x, bound);
      EXPECT_NEAR(over_positions / kDraws, x, bound);
    }
    // The two stages share their noise, and yet all of its values together resolve 2^-16 of a gap.
    double over_noise = 0;
    for (u32 noise = 0; noise <= 0xffff; ++noise) over_noise += stored<Codec>(x, noise, scale);
    EXPECT_NEAR(over_noise / 0x10000, x, gap(x, bits) / 0x10000);
  }
}

TEST(Formats, TheNoiseOfTwoElementsIsUncorrelated) {
  constexpr int kSteps = 1 << 14;
  for (const u32 distance : {1, 2, 3, 256, 768, 4096, 1 << 16}) {
    for (const u32 mask : {0xffff, 0xf}) {  // What each stage of int8 goes by.
      const auto centred = [&](u32 step, u32 position) {
        return ((noise_at(step, position) & mask) + 0.5) / (mask + 1) - 0.5;
      };
      double correlation = 0;
      for (u32 step = 0; step < kSteps; ++step) {
        correlation += 12 * centred(step, 5) * centred(step, 5 + distance) / kSteps;
      }
      EXPECT_NEAR(correlation, 0, 5 / std::sqrt(kSteps)) << distance;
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

template <class Codec>
void expect_finest_window() {
  std::mt19937 random(5);
  for (int i = 0; i < 100000; ++i) {
    const u32 largest = 1 + random() % 0x7f7f;
    const u32 smallest = largest - random() % std::min<u32>(largest, 128 << i % 7);
    u32 shift = 0;
    while (shift < 4 && ceil_div(largest, 1 << shift) - (smallest >> shift) >= Codec::kCodes) ++shift;
    ASSERT_EQ(Codec::scale_for(largest, smallest - 1) & 0xff, 16 + shift) << largest << " " << smallest;
  }
}

TEST(Int8, TheWindowIsTheFinestThatHoldsTheBlock) {
  expect_finest_window<Int8<true>>();
  expect_finest_window<Int8<false>>();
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
      const Values v = stored_block<Int8<false>>(second, noise ^ 0xffff);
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
