/// The sizes of a launch that can be tuned without a rebuild. `schuss bench --suite launch` tries them.
#pragma once

#include "lane/base.h"

namespace schuss::cuda {

struct LaunchOptions {
  /// Elements per block, in the sweep that reads the gradients alone and in an update.
  i64 measure_chunk = 32768, update_chunk = 8192;
  /// How many blocks of an update must fit one SM, which caps their registers. 0 leaves it to the compiler.
  int blocks_per_sm = 0;

  /// The defaults, but for SCHUSS_CUDA_MEASURE_CHUNK, SCHUSS_CUDA_UPDATE_CHUNK and SCHUSS_CUDA_BLOCKS_PER_SM.
  static LaunchOptions from_environment();
};

}  // namespace schuss::cuda
