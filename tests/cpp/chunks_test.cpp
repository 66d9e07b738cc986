/// Tensors too large to allocate, cut into chunks without their memory.
#include <gtest/gtest.h>

#include "step/backend.h"

namespace schuss {
namespace {

constexpr i64 kPast31 = (i64{1} << 31) + 5;
constexpr i64 kPast32 = (i64{1} << 32) + 5;

TEST(Chunks, CoverATensorOfBillionsOfElementsExactlyOnce) {
  const Extents cases[] = {{1, 1, kPast31}, {1, 1, kPast32}, {1, kPast32, 3}, {3, 70'001, 70'001}};
  for (const Extents& extents : cases) {
    for (const bool factored : {false, true}) {
      if (factored && extents.rows == kPast32) continue;  // Millions of chunks, and nothing new.
      Job job = {.extents = extents, .first_chunk = kPast32};
      make_cpu_backend()->cut(job, {.factored = factored});
      // Chunks come in reading order, so they cover all once if each starts where the last one ended.
      i64 matrix = 0, row = 0, column = 0;
      for (i64 number = 0; number < extents.matrices * job.bands() * job.strips(); ++number) {
        const Chunk c = job.chunk(job.first_chunk + number);
        ASSERT_TRUE(c.matrix == matrix && c.row == row && c.column == column && c.rows > 0 && c.columns > 0);
        if ((column += c.columns) != extents.columns) continue;
        column = 0;
        if ((row += c.rows) != extents.rows) continue;
        row = 0;
        ++matrix;
      }
      EXPECT_TRUE(matrix == extents.matrices && row == 0 && column == 0);
    }
  }
}

TEST(Chunks, ATileIsAddressedInSixtyFourBits) {
  constexpr Extents kExtents = {1, 1 << 21, 1 << 20};
  const Tile tile = Tile::at({.local = kExtents, .whole = kExtents}, 0, 1 << 20, 512);
  EXPECT_EQ(tile.offset, (i64{1} << 40) + 512);
  EXPECT_EQ(tile.block, (i64{1} << 32) + 2);
}

}  // namespace
}  // namespace schuss
