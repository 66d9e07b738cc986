/// A factor for each step of a run. The format is in docs/schedules.md.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "schuss/value.h"

namespace schuss {

struct CompiledSchedule;

/// An optimizer takes the definition itself, as an option. This class is for looking at its values.
///
///     Schedule(Dict{{"name", "cosine"}, {"warmup_steps", 100}, {"total_steps", 1000}}).at(550)  // 0.5
class Schedule {
 public:
  /// None gives a constant 1. Throws Error for a bad definition, which it calls `key`.
  explicit Schedule(const Value& definition, std::string_view key = "schedule");

  /// The factor that the next update uses, after `updates` updates and no skipped step.
  /// `tokens_per_step` is needed if the schedule counts tokens and does not state that number itself.
  [[nodiscard]] double at(std::int64_t updates, std::optional<std::int64_t> tokens_per_step = {}) const;

  /// The step at which the last stage ends. None for a constant, or if it depends on the caller's tokens.
  [[nodiscard]] std::optional<std::int64_t> horizon() const;

 private:
  std::shared_ptr<const CompiledSchedule> compiled_;
};

}  // namespace schuss
