/// The schedules that have a name, as compositions of shapes.
#pragma once

#include <optional>

#include "options/fields.h"
#include "schuss/schedule.h"

namespace schuss {

/// What a schedule's position counts.
struct ScheduleUnit {
  bool tokens = false;
  /// The tokens in the first n steps, if the definition states them.
  std::optional<Schedule> tokens_after;
};

struct Expansion {
  Value shapes;
  std::optional<double> total;  ///< The horizon, if one was given.
};

/// Reads a named schedule. `other_keys` may stand beside its own.
Expansion expand_named(Fields& fields, const ScheduleUnit& unit, const Names& other_keys);

/// Sets the length `stem` ("total" or "warmup") to `steps` in the named schedules of `definition` that
/// see the run's own position; with `replace` off, only where it is missing. Returns whether it has any.
bool set_named_length(Value& definition, const std::string& stem, std::int64_t steps, bool replace);

}  // namespace schuss
