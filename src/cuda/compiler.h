/// Compiles kernels with NVRTC, and keeps them on disk.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "decide/kernel_key.h"
#include "registry/rule_table.h"

namespace schuss::cuda {

/// One entry point, and the program that defines it.
struct Source {
  std::string name, text;
  bool has_user_rules = false;

  static Source of_sweep(const KernelKey& key, int blocks_per_sm = 0, CompiledRules rules = {});
  static Source of_stages(CompiledRules rules);
};

struct Compiled {
  std::string cubin;
  std::filesystem::path file;  ///< Empty if the cache could not be written.
};

/// The newest of the `known` architectures whose machine code runs on `wanted`, or 0 if there is none.
int compatible_architecture(int wanted, std::span<const int> known);

/// Machine code that runs on an architecture such as 90, from the cache or else from NVRTC. A source
/// with users' rules is kept beside it as NAME.cu, for profilers and debuggers.
Compiled compile(const Source& source, int architecture);

}  // namespace schuss::cuda
