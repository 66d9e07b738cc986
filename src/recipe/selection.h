/// Finds the entries that select each parameter, and the globs that select nothing.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "recipe/recipe.h"
#include "schuss/plan.h"

namespace schuss {

class Selection {
 public:
  Selection(const CheckedRecipe& recipe, std::span<const ParameterInfo> parameters,
            const Predicates& predicates);

  /// The positions of the entries that select a parameter.
  std::vector<std::size_t> entries_for(std::size_t parameter, Role role);

  /// After every parameter has been asked about. Throws instead of warning where the recipe is strict.
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  /// A glob that must select something, and the best that it has selected so far.
  struct Demand {
    enum Met : std::uint8_t { nothing, frozen, trainable };

    const Glob* glob;
    bool on_module;
    Met met = nothing;
  };

  [[nodiscard]] std::string why_unmet(const Demand& demand) const;

  const CheckedRecipe& recipe_;
  std::span<const ParameterInfo> parameters_;
  // Each has one item for each entry.
  std::vector<const Predicates::mapped_type*> predicates_;
  std::vector<std::vector<Demand>> demands_;
};

}  // namespace schuss
