/// The options of a parameter group, and the state that they call for.
#pragma once

#include <string_view>
#include <vector>

#include "schuss/tensor.h"
#include "schuss/value.h"

namespace schuss {

/// "rule" and any options of that rule or of the engine, under the names that recipes and Python use:
///
///     Options{{"rule", "adamw"}, {"lr", 3e-4}, {"betas", List{0.9, 0.95}}, {"max_grad_norm", 1.0}}
using Options = Dict;

/// Every name that "rule" accepts.
std::vector<std::string_view> rule_names();

/// The options of `rule` itself, "lr" and "weight_decay" first, with their defaults.
const Options& rule_defaults(std::string_view rule);

/// The options that every rule has, with their defaults.
const Options& engine_defaults();

/// Whether `key` means anything under `rule`. A framework that keeps keys of its own in a group passes on
/// only these.
bool is_option(std::string_view rule, std::string_view key);

/// The same keys with each value in its own type and spelling: "1e-4" becomes a number, "AdamW" becomes
/// "adamw". Throws Error for an unknown key, a bad value, or options that exclude each other.
Options checked_options(const Options& options);

/// Where a rank's part of a tensor lies in the whole.
struct Shard {
  Shape global_shape = {};
  Shape offset = {};
  /// Whether all ranks have equally many columns. Without that, rows that are cut cannot have 8-bit state.
  bool even_columns = false;
};

/// One tensor of a parameter's state. It starts as zeros.
struct StateSpec {
  /// What it has one value for. Unless it is `owned`, element and block state is sharded like the parameter,
  /// and every rank holds the whole of the other kinds.
  enum Extent : std::uint8_t { element, block, row, column, scalar, other };

  const char* name;
  Extent extent;
  DType dtype;
  Shape shape;
  /// It belongs to a matrix rule's work on the whole parameter, and exists on the owner alone.
  bool owned = false;
};

/// The state that a parameter of this type and shape has under `options`.
std::vector<StateSpec> state_specs(const Options& options, DType dtype, const Shape& shape,
                                   const Shard* shard = nullptr);

/// Whether these options treat parameters as matrices, and so need a LinearAlgebra.
bool is_matrix_rule(const Options& options);

/// About how many operations the owner of such a parameter spends on a step, for sharing the work out.
double matrix_work(const Options& options, const Shape& whole);

}  // namespace schuss
