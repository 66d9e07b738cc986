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
  formats::Format grad = formats::kFp32;
  formats::Format planes[kPlanes] = {};

  bool operator==(const KernelKey&) const = default;

  /// The statistics that it gathers for each chunk.
  [[nodiscard]] SCHUSS_INLINE constexpr u32 columns() const {
    if (measure) return (summarise != 0 ? 0b11111U : 1U) << column::kGrad;
    u32 mask = ((1U << sums) - 1) << column::kRuleSums;
    for (int p = 0; p < kPlanes; ++p) mask |= (summarise >> p & 1) != 0 ? 0b1111U << column::of_plane(p) : 0;
    return mask;
  }

  /// One hexadecimal digit per member, and two for the rule.
  [[nodiscard]] SCHUSS_INLINE constexpr u64 pack() const {
    const u32 digits[] = {measure,   u32(rule) >> 4, u32(rule) & 15, u32(pass), reads,
                          writes,    summarise,      u32(sums),      factored,  grad,
                          planes[0], planes[1],      planes[2],      planes[3]};
    u64 code = 0;
    for (const u32 digit : digits) code = code << 4 | digit;
    return code;
  }

  SCHUSS_INLINE static constexpr KernelKey unpack(u64 code) {
    u32 d[14] = {};
    for (int i = 0; i < 14; ++i) d[i] = u32(code >> (4 * (13 - i))) & 15;
    using formats::Format;
    return {d[0] != 0,    int(d[1] << 4 | d[2]),
            int(d[3]),    d[4],
            d[5],         d[6],
            int(d[7]),    d[8] != 0,
            Format(d[9]), {Format(d[10]), Format(d[11]), Format(d[12]), Format(d[13])}};
  }
};

}  // namespace schuss
