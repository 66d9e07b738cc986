/// Sorts a model's parameters into groups by a recipe. It needs no tensor data.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "schuss/options.h"
#include "schuss/recipe.h"
#include "schuss/tensor.h"

namespace schuss {

enum class Role : std::uint8_t { matrix, embedding, lm_head, norm, bias, vector, expert };

std::string_view name_of(Role role);

struct ParameterInfo {
  std::string name;
  Shape shape = {};  ///< Of the whole tensor, if it is sharded.
  DType dtype = DType::float32;
  /// The class name of the module that owns it, then those of its base classes.
  std::vector<std::string> module_classes = {};
  /// If absent, it follows from the name, the shape and the module.
  std::optional<Role> role = {};
  bool trainable = true;
  bool in_output_head = false;  ///< The model says that the module gives its logits.
  /// For a further name of a tied tensor, the position of its first.
  std::optional<std::size_t> tied_to = {};
  /// For an expert that is not reduced over all ranks, the name of its process group.
  std::optional<std::string> expert_group = {};
  /// For a query, key or value projection, how many heads its outputs are. "per_head_muon" needs it.
  std::int64_t attention_heads = 0;
};

struct PlannedGroup {
  /// "rule", all its options and the engine options that were set. Multipliers are folded in.
  Options options;
  /// What describes the group without affecting an update: "tags", "lr_mult", "wd_mult", "moe", "name".
  Dict labels;
  std::vector<std::size_t> members;  ///< Positions among the parameters.
  std::vector<std::size_t> entries;  ///< Positions in the recipe's "groups" that selected them.
  std::int64_t elements = 0;
  std::int64_t state_bytes = 0;
  /// For each member, a sentence on why it has its role, and one on why it has its rule.
  std::vector<std::string> reasons = {};
};

struct Plan {
  struct LeftOut {
    std::size_t parameter;
    std::string reason;
  };

  std::vector<PlannedGroup> groups;
  std::vector<Role> roles;  ///< One for each parameter.
  std::vector<LeftOut> left_out;
  std::vector<std::string> warnings;
};

/// By tag: a test of a parameter's position, which replaces the selectors of the entries that give the tag.
using Predicates = std::map<std::string, std::function<bool(std::size_t)>>;

/// Throws Error if the recipe does not fit the parameters.
Plan plan(const Recipe& recipe, std::span<const ParameterInfo> parameters, const Predicates& predicates = {});

}  // namespace schuss
