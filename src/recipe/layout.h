/// How one parameter is stored: the format of each plane, and the state tensors that this takes.
#pragma once

#include "recipe/settings.h"

namespace schuss {

/// Which pointer of a TensorRecord a state tensor goes to.
struct Slot {
  enum Kind : u8 { kStep, kNormAverage, kWords, kExtra, kLine } kind;
  int index = 0;  ///< The plane, or 0 for rows and 1 for columns.
};

struct Layout {
  /// Throws Error for a type or a way of sharding that the options do not allow. The message is a predicate,
  /// to be put after the parameter's name.
  Layout(const Settings& settings, DType dtype, const Shape& shape, const Shard* shard);

  /// Calls `visit(StateSpec, Slot)` for each state tensor.
  template <class Visit>
  void each_state(Visit visit) const {
    visit(StateSpec{"step", StateSpec::scalar, DType::float32}, Slot{Slot::kStep});
    for (int p = 1; p < kPlanes; ++p) {
      if ((stored >> p & 1) == 0) continue;
      visit(field_spec(p), Slot{Slot::kWords, p});
      if (is_blocked(p)) visit(scale_spec(p), Slot{Slot::kExtra, p});
    }
    for (int i = 0; factored && i < 2; ++i) visit(line_spec(i), Slot{Slot::kLine, i});
    if (has_master()) visit(master_spec(), Slot{Slot::kExtra, 0});
    if (settings.record.max_grad_norm_ratio != kUnset) {
      visit(StateSpec{"grad_norm_exp_avg", StateSpec::scalar, DType::float32}, Slot{Slot::kNormAverage});
    }
  }

  const Settings& settings;
  const Shape& shape;
  const Shape& whole_shape;
  bool factored;
  u32 unused;  ///< Planes, as the rule declares them.
  u32 stored;  ///< Planes that exist.
  formats::Format formats[kPlanes] = {};
  Extents local, whole, first;

 private:
  [[nodiscard]] bool is_blocked(int plane) const { return formats[plane] >= formats::kSignedInt8; }
  [[nodiscard]] bool has_master() const { return formats[0] >= formats::kSplit16; }
  [[nodiscard]] StateSpec field_spec(int plane) const;
  [[nodiscard]] StateSpec scale_spec(int plane) const;
  [[nodiscard]] StateSpec line_spec(int which) const;
  [[nodiscard]] StateSpec master_spec() const;
  void place(const Shape& offset, bool by_rows);
};

}  // namespace schuss
