/// Linear algebra for a host that has none of its own.
#pragma once

#include <memory>
#include <string>

#include "schuss/algebra.h"

namespace schuss {

/// BLAS and LAPACK, on the CPU. They are loaded at run time, so a program without matrix rules needs neither.
/// Throws Error if that fails.
///
/// `library` has LAPACK with 32-bit integers, and has or links BLAS: "libopenblas.so.0" and "libmkl_rt.so" do
/// too. `prefix` is what some builds put before each routine's name.
std::unique_ptr<LinearAlgebra> load_blas(const std::string& library = "liblapack.so.3",
                                         const std::string& prefix = "");

}  // namespace schuss
