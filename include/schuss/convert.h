/// Moves saved state from one storage format into another. Each side's format follows from its type.
/// Every tensor must be aligned to its elements.
#pragma once

#include <optional>
#include <string_view>

#include "schuss/options.h"

namespace schuss {

/// In the "int8" format, each row has one scale for every run of this many elements.
constexpr int kScaleBlock = 256;

/// One per-element field of a rule's state, on the CPU.
struct StoredField {
  /// float32, bfloat16, or uint8 for the "int8" format.
  TensorView values;
  /// With uint8 values, the state tensor "<name>_scale".
  std::optional<TensorView> scales = {};
};

/// Rewrites the field `name` of the rule in `options`, rounding to nearest.
void convert_field(const Options& options, std::string_view name, const StoredField& from,
                   const StoredField& to);

/// Rewrites what is kept beside a bfloat16 weight, which stays as it is. `from` and `to` are each a
/// "weight_remainder" (int16 or int8) or a "master_weight" (float32), on the CPU.
void convert_master(const TensorView& weight, const TensorView& from, const TensorView& to);

}  // namespace schuss
