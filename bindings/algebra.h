#pragma once

#include "schuss/algebra.h"

namespace schuss::python {

/// torch's kernels, on the CPU and on CUDA. It takes the GIL for each call.
LinearAlgebra& torch_algebra();

}  // namespace schuss::python
