/// The rules as the host sees them: their declarations as data, under every name that they go by. The table
/// only grows, so what it hands out stays valid.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "decide/tables.h"
#include "matrix/rule.h"
#include "options/option_reader.h"

namespace schuss {

namespace cpu {
struct RuleModule;
}

using RuleOptions = decltype(GroupRecord::options);

/// What the back ends compile for a pointwise rule that is not built in.
struct RuleCode {
  std::string type, text;  ///< The header `text` defines the struct `type`.
  /// CPU modules that were built ahead of time, by instruction set.
  std::vector<std::pair<std::string, const cpu::RuleModule*>> modules = {};
};

struct RuleInfo {
  /// Its position in rules::All. With `code` it is a larger number that follows from the text, and not from
  /// the order of registration, since cached kernels contain it.
  int id;
  const char* name;
  double lr, weight_decay;
  std::vector<rules::Field> fields;
  std::vector<std::string> scale_names;  ///< Of each field's block scales.
  std::span<const char*const> counters, scalars, lines;
  std::vector<rules::Access> passes;
  const char* metric_name = nullptr;
  bool is_adam = false;

  /// Throws Error for options that exclude each other.
  std::function<RuleOptions(OptionReader&)> read;
  const char* (*excuse)(const RuleOptions&, int pass);
  bool (*sets_rate)(const RuleOptions&);
  u32 (*unused)(const RuleOptions&, bool factored);
  double (*metric)(const double* sums);
  bool global_sums = false;
  bool tracks_weight = false;
  bool reads_shape = false, reads_ndim = false;  ///< As detail::TracedCode has them.
  bool (*decays_by_keep)(const RuleOptions&);
  /// Sets the option that a schedule drives, and returns whether there is one.
  std::function<bool(RuleOptions&, GroupRecord::Schedule, double value)> set_scheduled;

  /// For a matrix rule, which reads its own options. The rest then describes its sweeps.
  const matrix::Entry* matrix = nullptr;

  // Empty for a built-in rule.
  std::string origin = {};  ///< Where it is defined.
  std::string digest = {};  ///< Tells its definitions apart.
  std::shared_ptr<const RuleCode> code = {};
};

/// Rules that have `code`, in the order of their ids.
using CompiledRules = std::span<const RuleInfo* const>;

std::vector<const RuleInfo*> rules_with_code(std::vector<const RuleInfo*> rules);

/// `entry` has to last as long as the program.
RuleInfo describe_matrix_rule(const matrix::Entry& entry);

/// A name for a rule with other defaults.
struct Alias {
  std::string_view name, rule;
  Dict preset;
};

std::span<const Alias> aliases();

struct NamedRule {
  std::string_view name;
  const RuleInfo* rule;
  Dict preset = {};
  mutable std::atomic<bool> is_replaced = false;  ///< By a later definition.

  /// What `rule_options` and `rule_defaults` return, from their first call on.
  mutable std::once_flag described = {};
  mutable Dict options = {}, defaults = {};
};

std::span<const NamedRule* const> named_rules();
/// Throws Error, with a suggestion, unless `name` is a rule's in some letter case. `key` is for the message.
const NamedRule& find_rule(const Value& name, std::string_view key = "rule");
/// Adds a user's rule, in the place of one of the same name and another digest. Throws Error for the name of
/// a built-in rule. A rule that has `code` and no `digest` gets that of its code.
void add_rule(RuleInfo rule);

}  // namespace schuss
