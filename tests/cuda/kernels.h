/// The CUDA kernels, as the host compiler builds them.
#pragma once

#include <cstddef>
#include <sstream>
#include <string>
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

/// The KernelKey whose members a sweep's name lists, as C++. From the tenth on they are formats.
inline std::string key_of(const std::string& name) {
  std::istringstream members(name.substr(std::size("schuss_sweep")));
  std::string key = "schuss::KernelKey{";
  int count = 0;
  for (std::string member; std::getline(members, member, '_');)
    key += (++count > 9 ? "schuss::formats::Format(" : "(") + member + "), ";
  return key + "}";
}

}  // namespace emulated
