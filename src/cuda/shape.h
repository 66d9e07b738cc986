/// The shape of every launch, which host and device code both need to know.
#pragma once

#include "formats/codec.h"

namespace schuss::cuda {

constexpr int kWarpSize = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
/// Elements per thread. A warp then holds one tile, and can find a block's scale by shuffles alone.
constexpr int kItems = formats::kBlock / kWarpSize;

}  // namespace schuss::cuda
