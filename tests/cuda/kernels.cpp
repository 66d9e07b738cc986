#include "kernels.h"

#include <algorithm>

#include "grid.h"
#include "lane/base.h"

// Unrolled and inlined under the sanitizers, the kernels would take minutes to build.
#undef SCHUSS_INLINE
#undef SCHUSS_UNROLL
#define SCHUSS_INLINE inline
#define SCHUSS_UNROLL

#include "cuda/kernels.h"

namespace emulated {
namespace {

using schuss::Launch;

template <schuss::u64 kCode>
void sweep(void* const* arguments) {
  schuss::cuda::sweep<kCode>(*static_cast<const Launch*>(arguments[0]));
}

void stage(void* const* arguments) {
  schuss::cuda::stage(*static_cast<const Launch*>(arguments[0]), *static_cast<const int*>(arguments[1]));
}

}  // namespace

const Kernel* find_kernel(std::string_view name) {
#define SWEEP(code) {"schuss_sweep_" #code, {sizeof(Launch)}, sweep<0x##code##ULL>},
  static const Kernel kKernels[] = {
      {"schuss_stage", {sizeof(Launch), sizeof(int)}, stage},
#include "sweeps.inc"
  };
  const Kernel* found = std::ranges::find(kKernels, name, &Kernel::name);
  return found != std::end(kKernels) ? found : nullptr;
}

}  // namespace emulated
