/// The library and the hardware that it runs on.
#pragma once

#include <string>
#include <vector>

namespace schuss {

const char* version();

/// The builds of the CPU kernels that this machine can run, slowest first.
std::vector<std::string> instruction_sets();
/// The one in use: the fastest, or the one that the environment variable SCHUSS_ISA names. An Optimizer
/// keeps the one that it first ran with. Throws Error if the machine cannot run that.
std::string instruction_set();

}  // namespace schuss
