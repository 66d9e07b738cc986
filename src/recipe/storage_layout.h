/// How one parameter is stored: the format of each plane, and the state tensors that this takes.
#pragma once

#include <tuple>

#include "recipe/settings.h"

namespace schuss {

/// Which pointer of a TensorRecord a state tensor goes to.
struct StateRole {
  enum Kind : u8 {
    kStep,
    kStarted,
    kNormAverage,
    kWords,
    kExtra,
    kLine,
    kScalar,
    kAverage,
    kAverageStarted,
    kRadii,
    kOwned
  } kind;
  int index = 0;  ///< The plane, 0 for rows and 1 for columns, or the position among its kind.
};

struct StorageLayout {
  /// Throws Error for a type or a way of sharding that the options do not allow. The message is a predicate,
  /// to be put after the parameter's name.
  StorageLayout(const Settings& settings, DType dtype, const Shape& shape, const Shard* shard);

  /// All that a layout takes from the settings. A new learning rate or beta leaves it as it is.
  static auto inputs(const Settings& s) {
    return std::tuple(s.rule, s.matrix, s.master, s.state_dtype, s.modifiers,
                      s.record.max_grad_norm_ratio != kUnset, s.rule->unused(s.record.options, false),
                      s.rule->unused(s.record.options, true));
  }

  /// Calls `visit(StateSpec, StateRole)` for each state tensor.
  template <class Visit>
  void each_state(Visit visit) const {
    visit(StateSpec{"step", StateSpec::scalar, DType::float32}, StateRole{StateRole::kStep});
    for (int p = 1; p < kPlanes; ++p) {
      if (((stored & ~scratch) >> p & 1) == 0) continue;
      visit(field_spec(p), StateRole{StateRole::kWords, p});
      if (is_blocked(p)) visit(scale_spec(p), StateRole{StateRole::kExtra, p});
    }
    for (int i = 0; factored && i < 2; ++i) visit(line_spec(i), StateRole{StateRole::kLine, i});
    for (std::size_t i = 0; i < settings.rule->scalars.size(); ++i) {
      visit(StateSpec{settings.rule->scalars[i], StateSpec::scalar, DType::float32},
            StateRole{StateRole::kScalar, int(i)});
    }
    if (has_master()) visit(master_spec(), StateRole{StateRole::kExtra, 0});
    if (settings.record.max_grad_norm_ratio != kUnset) {
      visit(StateSpec{"grad_norm_exp_avg", StateSpec::scalar, DType::float32},
            StateRole{StateRole::kNormAverage});
    }
    if (settings.matrix && settings.matrix->idle_first_call) {
      visit(StateSpec{"started", StateSpec::scalar, DType::float32}, StateRole{StateRole::kStarted});
    }
    if ((modifiers & modifiers::kHyperball) != 0) {
      visit(StateSpec{"hyperball_R", is_stack() ? StateSpec::other : StateSpec::scalar, DType::float32,
                      is_stack() ? Shape{whole_shape[0]} : Shape{}},
            StateRole{StateRole::kRadii});
    }
    if ((modifiers & modifiers::kAverage) != 0) {
      visit(StateSpec{"ema_params", StateSpec::element, DType::float32, shape},
            StateRole{StateRole::kAverage});
      visit(StateSpec{"ema_started", StateSpec::scalar, DType::float32},
            StateRole{StateRole::kAverageStarted});
    }
    for (std::size_t i = 0; i < owned.size(); ++i) visit(owned[i], StateRole{StateRole::kOwned, int(i)});
  }

  /// How many sets of sums a dry run gathers.
  [[nodiscard]] i64 dry_matrices() const {
    return is_stack() ? whole.matrices : (modifiers & modifiers::kNeedSums) != 0 ? 1 : 0;
  }

  const Settings& settings;
  const Shape& shape;
  const Shape& whole_shape;
  u32 modifiers;  ///< Those of the group that apply to it.
  bool factored;
  u32 unused;       ///< Planes, as the rule declares them.
  u32 stored;       ///< Planes that exist.
  u32 scratch = 0;  ///< Those among them that are no state.
  std::vector<StateSpec> owned;
  formats::Format formats[kPlanes] = {};
  Extents local, whole, first;

 private:
  /// Each of its matrices has a radius of its own.
  [[nodiscard]] bool is_stack() const {
    return (modifiers & modifiers::kHyperball) != 0 && shape.size() == 3;
  }
  [[nodiscard]] bool is_blocked(int plane) const { return formats[plane] >= formats::kSignedInt8; }
  [[nodiscard]] bool has_master() const { return formats[0] >= formats::kSplit16; }
  [[nodiscard]] StateSpec field_spec(int plane) const;
  [[nodiscard]] StateSpec scale_spec(int plane) const;
  [[nodiscard]] StateSpec line_spec(int which) const;
  [[nodiscard]] StateSpec master_spec() const;
  void place(const Shape& offset, bool by_rows);
};

/// Puts `subject` before the errors of `work`, which are predicates as StorageLayout's are.
template <class Work>
auto about_parameter(Work work, const std::string& subject = "a parameter") {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(subject + " " + error.what());
  }
}

}  // namespace schuss
