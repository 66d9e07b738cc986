/// The kernels' source, for the host compiler.
#pragma once

#include "grid.h"
#include "lane/base.h"

// Unrolled and inlined under the sanitizers, the kernels would take minutes to build.
#undef SCHUSS_INLINE
#undef SCHUSS_UNROLL
#define SCHUSS_INLINE inline
#define SCHUSS_UNROLL

#include "cuda/kernels.h"

namespace emulated {

using schuss::Launch;

template <schuss::KernelKey kKey>
void sweep(void* const* arguments) {
  schuss::cuda::sweep<kKey>(*static_cast<const Launch*>(arguments[0]));
}

template <int... kIds>
void stage(void* const* arguments) {
  schuss::cuda::stage<kIds...>(*static_cast<const Launch*>(arguments[0]),
                               *static_cast<const int*>(arguments[1]));
}

}  // namespace emulated
