/// From a rule's declarations to data.
#pragma once

#include <algorithm>

#include "registry/rule_table.h"

namespace schuss {

inline std::span<const char* const> until_null(std::span<const char* const> names) {
  return {names.begin(), std::find(names.begin(), names.end(), nullptr)};
}

template <class Rule>
bool set_scheduled(RuleOptions& opaque, GroupRecord::Schedule which, double value) {
  auto options = opaque.get<typename Rule::Options>();
  double* option = which == GroupRecord::kMomentum ? Rule::momentum_of(options) : Rule::beta2_of(options);
  if (option == nullptr) return false;
  *option = value;
  opaque.set(options);
  return true;
}

template <class Rule>
RuleInfo describe_rule(int id) {
  using Own = typename Rule::Options;
  RuleInfo info = {
      .id = id,
      .name = Rule::kName,
      .lr = Rule::kLr,
      .weight_decay = Rule::kWeightDecay,
      .counters = until_null(Rule::kCounters),
      .scalars = until_null(Rule::kScalars),
      .lines = until_null(Rule::kLines),
      .metric_name = Rule::kMetric,
      .excuse = [](const RuleOptions& o, int pass) { return Rule::excuse(o.get<Own>(), pass); },
      .sets_rate = [](const RuleOptions& o) { return Rule::sets_rate(o.get<Own>()); },
      .unused = [](const RuleOptions& o, bool factored) { return Rule::unused(o.get<Own>(), factored); },
      .metric = Rule::metric,
      .global_sums = Rule::kGlobalSums,
      .tracks_weight = Rule::kTracksWeight,
      .decays_by_keep = [](const RuleOptions& o) { return Rule::decays_by_keep(o.get<Own>()); },
      .set_scheduled = set_scheduled<Rule>};
  if constexpr (requires { Rule::kFields; })
    info.fields = {std::begin(Rule::kFields), std::end(Rule::kFields)};
  if constexpr (Rule::kName != nullptr) {
    info.read = [](OptionReader& reader) {
      Own options;
      options.describe(reader);
      if (const char* conflict = Rule::conflict(options)) throw Error(conflict);
      RuleOptions opaque = {};
      opaque.set(options);
      return opaque;
    };
  }
  Rule::Passes::each([&]<class Pass>(Pass, int) { info.passes.push_back(Pass::kAccess); });
  return info;
}

}  // namespace schuss
