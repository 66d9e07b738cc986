#include "cuda/launch_options.h"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <string>

#include "cuda/shape.h"
#include "schuss/value.h"

namespace schuss::cuda {
namespace {

i64 read_variable(const char* name, i64 fallback, i64 least, i64 most, i64 multiple) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == 0) return fallback;
  const char* end = text + std::strlen(text);
  i64 value = -1;
  if (std::from_chars(text, end, value).ptr == end && value >= least && value <= most &&
      value % multiple == 0)
    return value;
  throw Error(std::string(name) + " is '" + text + "'. Unset it, or give " +
              (multiple == 1 ? "a whole number" : "a multiple of " + std::to_string(multiple)) + " from " +
              std::to_string(least) + " to " + std::to_string(most) + ".");
}

}  // namespace

LaunchOptions LaunchOptions::from_environment() {
  constexpr i64 kTile = formats::kBlock;
  constexpr i64 kLargestChunk = 1 << 20;
  constexpr i64 kMostThreadsPerSm = 2048;
  const LaunchOptions usual;
  return {read_variable("SCHUSS_CUDA_MEASURE_CHUNK", usual.measure_chunk, kTile, kLargestChunk, kTile),
          read_variable("SCHUSS_CUDA_UPDATE_CHUNK", usual.update_chunk, kTile, kLargestChunk, kTile),
          int(read_variable("SCHUSS_CUDA_BLOCKS_PER_SM", usual.blocks_per_sm, 0, kMostThreadsPerSm / kThreads,
                            1))};
}

}  // namespace schuss::cuda
