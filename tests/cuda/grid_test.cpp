/// The emulation has to catch what it is there to catch.
#include "grid.h"

#include <gtest/gtest.h>

#include <vector>

namespace emulated {
namespace {

TEST(Grid, AShuffleSwapsValuesWithinEachWarp) {
  std::vector<double> got(128);
  run_grid(2, 64, false, [&] {
    const unsigned i = 64 * blockIdx.x + threadIdx.x;
    got[i] = __shfl_xor_sync(~0U, i + 0.5, 5);
  });
  for (unsigned i = 0; i < got.size(); ++i) EXPECT_EQ(got[i], (i ^ 5) + 0.5);
}

TEST(Grid, SharedMemoryIsSafeToReadOnlyAfterABarrier) {
  int round = 0;
  const auto stale_reads = [&](bool with_barrier, bool backwards) {
    int stale = 0;
    ++round;
    run_grid(1, 64, backwards, [&] {
      __shared__ int value;
      if (threadIdx.x == 0) value = round;
      if (with_barrier) __syncthreads();
      stale += value != round ? 1 : 0;
    });
    return stale;
  };
  EXPECT_EQ(stale_reads(true, false) + stale_reads(true, true), 0);
  EXPECT_EQ(stale_reads(false, false) + stale_reads(false, true), 63);
}

TEST(GridDeathTest, ABarrierThatOneWarpMissesIsAFailure) {
  const auto kernel = [] {
    if (threadIdx.x < 32) __syncthreads();
  };
  EXPECT_DEATH(run_grid(1, 64, false, kernel), "thread 0 is at a barrier .* thread 32 at the end");
}

TEST(GridDeathTest, AShuffleThatOneLaneMissesIsAFailure) {
  const auto kernel = [] {
    if (threadIdx.x != 40) __shfl_xor_sync(~0U, 0, 1);
    __syncthreads();
  };
  EXPECT_DEATH(run_grid(1, 64, false, kernel), "thread 32 is at a shuffle .* thread 40 at a barrier");
}

}  // namespace
}  // namespace emulated
