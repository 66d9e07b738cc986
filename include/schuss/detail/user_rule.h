/// How a front end describes a user's rule to the engine. This is no public interface, and may change.
#pragma once

#include <string>
#include <vector>

#include "schuss/value.h"

namespace schuss::detail {

/// It takes one of `choices` if there are any, and else values of its default's kind: a flag, a number, or a
/// list of as many numbers.
struct UserOption {
  std::string name;
  Value default_value;
  bool takes_none = false;
  List choices = {};
  bool keeps_type = false;  ///< The value goes to a function as it is, so whole numbers and text stay such.
};

struct UserField {
  std::string name, kind;  ///< The kind is "signed", "nonnegative" or "weight".
};

struct UserRule {
  std::string name;
  std::string origin;  ///< "file:line", for messages.
  std::string digest;  ///< Equal for two definitions exactly if they do the same.
  double lr, weight_decay;
  std::vector<UserField> fields;
  std::vector<UserOption> options;
};

/// What a pass touches, as rules::Access has it.
struct TracedPass {
  bool grad;
  unsigned reads, writes;
  int sums;
};

/// A pointwise rule as header text. Its `Options` are one double for each number of UserRule::options, in
/// their order: NaN for none, 0 or 1 for a flag, and the position of a choice.
struct TracedCode {
  std::string type, text;
  std::vector<TracedPass> passes;
  int momentum = -1, beta2 = -1;  ///< The doubles that schedules drive, if any.
  bool reads_shape = false;       ///< How many elements or dimensions a tensor has.
  bool reads_ndim = false;        ///< The latter.
};

/// Needs no compiler. Throws Error for a name that is taken, or a rule past the engine's limits.
void register_traced_rule(const UserRule& rule, const TracedCode& code);

/// Caches the CUDA kernel for the stages of an optimizer that has all these rules. Returns its file.
std::vector<std::string> precompile_stages(int architecture, const std::vector<std::string>& rules);

}  // namespace schuss::detail
