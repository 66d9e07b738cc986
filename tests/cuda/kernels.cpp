#include "kernels.h"

#include <algorithm>

#include "device_code.h"

namespace emulated {

const Kernel* find_kernel(std::string_view name) {
#define SWEEP(name, ...) {#name, {sizeof(Launch)}, sweep<__VA_ARGS__>},
  static const Kernel kKernels[] = {
      {"schuss_stage", {sizeof(Launch), sizeof(int)}, stage<>},
#include "sweeps.inc"
  };
  const Kernel* found = std::ranges::find(kKernels, name, &Kernel::name);
  return found != std::end(kKernels) ? found : nullptr;
}

}  // namespace emulated
