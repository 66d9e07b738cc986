/// The memory that a step takes beside the state, worked out from shapes alone.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "schuss/algebra.h"
#include "schuss/options.h"

namespace schuss {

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

}  // namespace schuss
