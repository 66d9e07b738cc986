#pragma once

#include "schuss/blas.h"

namespace schuss::test {

/// The OpenBLAS among the Python environment's packages, or else the system's. Null if there is neither.
inline LinearAlgebra* lapack() {
  static const std::unique_ptr<LinearAlgebra> kLoaded = []() -> std::unique_ptr<LinearAlgebra> {
    if (*OPENBLAS_WHEEL != 0) return load_blas(OPENBLAS_WHEEL, "scipy_");
    try {
      return load_blas();
    } catch (const std::invalid_argument&) {
      return nullptr;
    }
  }();
  return kLoaded.get();
}

}  // namespace schuss::test
