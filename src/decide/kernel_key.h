#pragma once

#include "decide/tables.h"

namespace schuss {

/// Everything about a sweep that is the same for all its tensors. The CPU looks its routines up by it, and
/// CUDA compiles one kernel for each.
struct KernelKey {
  bool measure = false;  ///< The sweep over gradients alone; `summarise` then says whether in full.
  int rule = 0, pass = 0;
  u32 reads = 0, writes = 0, summarise = 0;  ///< Planes. Those written or summarised are also read.
  int sums = 0;
  bool factored = false;
  u32 modifiers = 0;
  formats::Format grad = formats::kFp32;
  formats::Format planes[kPlanes] = {};

  bool operator==(const KernelKey&) const = default;

  [[nodiscard]] SCHUSS_INLINE constexpr bool is_dry_run() const {
    return (modifiers & modifiers::kDryRun) != 0;
  }

  [[nodiscard]] SCHUSS_INLINE constexpr bool has_update_norm() const {
    return (modifiers & modifiers::kUpdateNorm) != 0;
  }

  /// The statistics that it gathers for each chunk.
  [[nodiscard]] SCHUSS_INLINE constexpr u32 columns() const {
    if (measure) return (summarise != 0 ? 0b11111U : 1U) << column::kGrad;
    u32 mask = ((1U << sums) - 1) << column::kRuleSums;
    if (has_update_norm()) mask |= 1U << column::kUpdateSquares;
    for (int p = 0; p < kPlanes; ++p) mask |= (summarise >> p & 1) != 0 ? 0b1111U << column::of_plane(p) : 0;
    return mask;
  }
};

}  // namespace schuss
