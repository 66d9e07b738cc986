/// The rules as the host sees them: their declarations as data, under every name that they go by.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "decide/tables.h"
#include "matrix/rule.h"
#include "options/option_reader.h"

namespace schuss {

using RuleOptions = decltype(GroupRecord::options);

struct RuleInfo {
  int id;  ///< Its position in rules::All.
  const char* name;
  double lr, weight_decay;
  std::vector<rules::Field> fields;
  std::vector<std::string> scale_names;  ///< Of each field's block scales.
  std::span<const char*const> counters, scalars, lines;
  std::vector<rules::Access> passes;
  const char* metric_name;
  bool is_adam;

  /// Throws Error for options that exclude each other.
  RuleOptions (*read)(OptionReader&);
  const char* (*excuse)(const RuleOptions&, int pass);
  bool (*sets_rate)(const RuleOptions&);
  u32 (*unused)(const RuleOptions&, bool factored);
  double (*metric)(const double* sums);
  bool global_sums;
  bool tracks_weight;
  bool (*decays_by_keep)(const RuleOptions&);
  /// Sets the option that a schedule drives, and returns whether there is one.
  bool (*set_scheduled)(RuleOptions&, GroupRecord::Schedule, double value);

  /// For a matrix rule, which reads its own options. The rest then describes its sweeps.
  const matrix::Entry* matrix = nullptr;
};

/// A name for a rule with other defaults.
struct Alias {
  std::string_view name, rule;
  Dict preset;
};

std::span<const Alias> aliases();

struct NamedRule {
  std::string_view name;
  const RuleInfo* rule;
  Dict preset;
};

std::span<const NamedRule> named_rules();
/// Throws Error, with a suggestion, unless `name` is a rule's in some letter case.
const NamedRule& find_rule(const Value& name);

}  // namespace schuss
