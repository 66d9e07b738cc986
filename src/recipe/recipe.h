/// A recipe as the planner reads it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "recipe/selector.h"
#include "schuss/recipe.h"

namespace schuss {

struct Entry {
  enum Require : std::uint8_t { each, any, none };

  std::string name;  ///< As errors call it: "groups[2]".
  Selector selector;
  Options options;
  std::optional<double> lr_mult, wd_mult, width_power;
  std::vector<std::string> tags;
  std::optional<bool> exclude;
  std::optional<std::string> error;
  bool exclusive = false;
  Require require = each;
};

struct CheckedRecipe {
  Dict data;
  Options options;
  /// Under a matrix rule at the top level, the options of the parameters that it does not suit.
  std::optional<Options> fallback;
  std::vector<Entry> entries;
  std::vector<std::string> tags;  ///< All that entries give.
  bool strict = true;
  bool infers_stacks = true;
  bool per_head = false;
  std::int64_t expert_cap = 0;  ///< The most elements in an expert group; 0 if experts stay where they are.
};

/// `options` with `changes` over them. A change of rule first drops the options of the old one.
Options overlaid(Options options, const Options& changes);

/// The name under "rule" in checked options.
const std::string& rule_of(const Options& options);

/// Whether checked options name a matrix rule.
bool names_matrix_rule(const Options& options);

/// Adds those of `tags` that `all` lacks.
void add_tags(std::vector<std::string>& all, const std::vector<std::string>& tags);

/// The keys of a recipe and of its entries that are no options.
Names recipe_keys();

}  // namespace schuss
