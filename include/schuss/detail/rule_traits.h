/// What a front end needs to know of a rule. This is no public interface, and may change.
#pragma once

#include <string_view>
#include <vector>

namespace schuss::detail {

struct RuleTraits {
  std::string_view base;                     ///< The rule itself, or the one that an alias stands for.
  std::string_view projected;                ///< The rule that it runs on a projected gradient, if any.
  std::vector<std::string_view> operations;  ///< What StepInputs::operation may be, beside "step".
  bool elementwise;                          ///< A step is all it does, and no element depends on another.
  bool reads_ndim;   ///< Its pointwise formula depends on how many dimensions a tensor has.
  bool adam;         ///< It is a form of Adam, with Adam's `betas` and `eps`.
  bool global_sums;  ///< Its first `update` in a step reads all its weights and gradients.
  /// Empty for a built-in rule. Two processes have defined a user's rule alike if they agree on this.
  std::string_view digest;
};

RuleTraits rule_traits(std::string_view rule);

}  // namespace schuss::detail
