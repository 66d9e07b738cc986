/// The half of a recipe's entry that says which parameters it is about.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "options/fields.h"
#include "recipe/glob.h"
#include "schuss/plan.h"

namespace schuss {

/// A parameter as an entry sees it.
struct Candidate {
  const ParameterInfo& info;
  Role role;
  const std::vector<std::string>& tags;  ///< From earlier entries.
};

/// Every list that is not empty must have an item that holds.
struct Selector {
  std::vector<Glob> match, module;
  std::vector<Role> roles;
  std::vector<std::int64_t> ndims;
  std::optional<std::int64_t> max_side;
  std::vector<std::string> tagged;
  std::vector<Selector> any;
  std::vector<Selector> none;  ///< The exception: none of these may hold.

  static const Names& keys();
  /// `known_tags` are those that earlier entries give.
  static Selector read(Fields& fields, const std::vector<std::string>& known_tags);

  [[nodiscard]] bool holds(const Candidate& candidate) const;
};

}  // namespace schuss
