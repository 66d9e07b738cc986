#pragma once

#include "cpu/kernels.h"

namespace schuss::cpu {

struct InstructionSet {
  const char* name;
  Kernel kernel;
  const char *build, *flags;  ///< As cmake/instruction_sets.cmake has them.
};

/// The fastest that this CPU runs, or the one that SCHUSS_ISA names.
InstructionSet chosen_set();

}  // namespace schuss::cpu
