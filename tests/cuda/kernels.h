/// The CUDA kernels, as the host compiler builds them.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

namespace emulated {

struct Kernel {
  std::string_view name;
  std::vector<std::size_t> parameter_sizes;
  /// One thread's work.
  void (*run)(void* const* arguments);
};

/// Null if there is none. The C++ tests have those that `cases()` need; under torch any is built on demand.
const Kernel* find_kernel(std::string_view name);

}  // namespace emulated
