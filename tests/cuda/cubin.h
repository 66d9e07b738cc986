#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace emulated {

/// What NVRTC's machine code says about how a kernel is to be launched.
struct Signature {
  std::vector<std::size_t> parameter_sizes;
  unsigned most_threads = 0;
};

/// A copy of the ELF file that starts at `image`, or nothing if none does.
std::string copy_cubin(const void* image);

std::optional<Signature> signature_of(const std::string& cubin, const std::string& kernel);

}  // namespace emulated
