/// Enough of CUDA's execution model to run device code on the host. Each thread of a block is a fiber, which
/// runs until it meets a shuffle or a barrier. The process aborts if the others do not meet the same one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

namespace emulated {

/// Blocks, warps and lanes take their turns in rising order, or else `backwards`. A warp runs as far ahead of
/// the others as barriers let it, so a missing barrier shows in one order or the other.
void run_grid(unsigned blocks, unsigned threads, bool backwards, const std::function<void()>& kernel);

// `line` is the caller's, and tells one meeting place from another.
std::uint64_t exchange(unsigned mask, std::uint64_t offered, int distance, int line);
void barrier(int line);

struct Index {
  unsigned x;
};

}  // namespace emulated

// NOLINTBEGIN(bugprone-reserved-identifier)
inline emulated::Index threadIdx, blockIdx;

// One block runs at a time.
#define __shared__ static

// Hints to the compiler.
#define __builtin_assume(condition) (void)(condition)
inline bool __isGlobal(const void* /*pointer*/) { return true; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <class Operation>
unsigned in_halves(unsigned a, unsigned b, Operation operation) {
  return operation(a >> 16, b >> 16) << 16 | (operation(a & 0xffff, b & 0xffff) & 0xffff);
}
inline unsigned __vadd2(unsigned a, unsigned b) { return in_halves(a, b, std::plus()); }
inline unsigned __vminu2(unsigned a, unsigned b) { return in_halves(a, b, std::ranges::min); }
inline unsigned __vmaxu2(unsigned a, unsigned b) { return in_halves(a, b, std::ranges::max); }

inline void __syncthreads(int line = __builtin_LINE()) { emulated::barrier(line); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  std::uint64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  word = emulated::exchange(mask, word, distance, line);
  std::memcpy(&value, &word, sizeof value);
  return value;
}
// NOLINTEND(bugprone-reserved-identifier)
