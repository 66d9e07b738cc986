/// What the matrix rules cost, worked out from shapes alone. This is no public interface, and may change.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "schuss/algebra.h"
#include "schuss/options.h"

namespace schuss::detail {

/// schuss::matrix_work, with `name` as the subject of an error about the shape.
double matrix_work(const Options& options, const Shape& whole, const std::string& name);

/// A parameter of a matrix rule.
struct PlacedMatrix {
  std::size_t group = 0;
  Shape whole = {};
  Shape local = {};  ///< Of a rank's part. It is the whole where ranks have copies.
  int owner = 0;
};

/// The bytes that a step takes for `matrices` on each rank, up to the last one that owns any. `ranks` share
/// the work through one Courier, unless there is only one. The device need not exist.
std::vector<std::int64_t> matrix_working_bytes(std::span<const Options> groups,
                                               std::span<const PlacedMatrix> matrices, int ranks,
                                               Device device, LinearAlgebra& algebra);

}  // namespace schuss::detail
