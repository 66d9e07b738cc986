/// The library and the hardware that it runs on.
#pragma once

#include <string>
#include <vector>

#include "schuss/options.h"

namespace schuss {

const char* version();

/// The builds of the CPU kernels that this machine can run, slowest first.
std::vector<std::string> instruction_sets();
/// The one in use: the fastest, or the one that the environment variable SCHUSS_ISA names. An Optimizer
/// keeps the one that it first ran with. Throws Error if the machine cannot run that.
std::string instruction_set();

/// Compiles the CUDA kernels that a group with these options and types can need, for an architecture such as
/// 90, into the cache on disk. It needs NVRTC but no GPU or driver. Returns the kernels' files.
std::vector<std::string> precompile(int architecture, const Options& options, DType weight, DType grad);

}  // namespace schuss
