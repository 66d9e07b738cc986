/// How each parameter of a model is trained, as plain data. The format is in docs/recipes.md.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "schuss/options.h"
#include "schuss/value.h"

namespace schuss {

struct CheckedRecipe;

///     Recipe({{"lr", 3e-4}, {"groups", List{Dict{{"role", "norm"}, {"weight_decay", 0}}}}})
class Recipe {
 public:
  /// `keywords` override `data`, and may also be "total_steps" and "warmup_steps". Throws Error for bad
  /// input.
  explicit Recipe(const Dict& data, const Dict& keywords = {});

  /// The keys that were given, and "rule", each value in its own type and spelling.
  [[nodiscard]] const Dict& to_dict() const;
  /// The part of that which is "rule" and options.
  [[nodiscard]] const Options& options() const;
  /// The top-level rate that the next update uses, after `updates` updates.
  [[nodiscard]] double lr_at(std::int64_t updates, std::optional<std::int64_t> tokens_per_step = {}) const;

  /// For the planner.
  [[nodiscard]] const CheckedRecipe& checked() const { return *checked_; }

 private:
  std::shared_ptr<const CheckedRecipe> checked_;
};

/// "lr", "weight_decay", "max_grad_norm" or "max_grad_norm_ratio" times its schedule; none if it is not set.
std::optional<double> scheduled_value(const Options& options, std::string_view key, std::int64_t updates,
                                      std::optional<std::int64_t> tokens_per_step = {});

/// The latest Schedule::horizon of the schedules in `options`.
std::optional<std::int64_t> horizon_of(const Options& options);

}  // namespace schuss
