#include "recipe/rule_table.h"

#include <algorithm>

#include "rules/rules.h"
#include "schuss/options.h"

namespace schuss {
namespace {

std::span<const char* const> until_null(std::span<const char* const> names) {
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
      .fields = {std::begin(Rule::kFields), std::end(Rule::kFields)},
      .counters = until_null(Rule::kCounters),
      .scalars = until_null(Rule::kScalars),
      .lines = until_null(Rule::kLines),
      .metric_name = Rule::kMetric,
      .is_adam = rules::Adams::kContains<Rule>,
      .excuse = [](const RuleOptions& o, int pass) { return Rule::excuse(o.get<Own>(), pass); },
      .sets_rate = [](const RuleOptions& o) { return Rule::sets_rate(o.get<Own>()); },
      .unused = [](const RuleOptions& o, bool factored) { return Rule::unused(o.get<Own>(), factored); },
      .metric = Rule::metric,
      .global_sums = Rule::kGlobalSums,
      .tracks_weight = Rule::kTracksWeight,
      .decays_by_keep = [](const RuleOptions& o) { return Rule::decays_by_keep(o.get<Own>()); },
      .set_scheduled = set_scheduled<Rule>};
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

RuleInfo describe_matrix_rule(RuleInfo sweeps, const matrix::Entry& entry) {
  sweeps.name = entry.name;
  sweeps.lr = entry.lr;
  sweeps.weight_decay = entry.weight_decay;
  sweeps.matrix = &entry;
  if (entry.momentum != nullptr) sweeps.fields[0].name = entry.momentum;
  return sweeps;
}

const std::vector<RuleInfo>& rule_infos() {
  static const std::vector<RuleInfo> infos = [] {
    std::vector<RuleInfo> all;
    rules::All::each([&]<class Rule>(Rule, int id) {
      if constexpr (Rule::kName != nullptr) {
        all.push_back(describe_rule<Rule>(id));
      } else {
        for (const matrix::Entry& entry : matrix::entries()) {
          if ((entry.lr == kUnset) != std::is_same_v<Rule, rules::Matrix<true>>) continue;
          all.push_back(describe_matrix_rule(describe_rule<Rule>(id), entry));
        }
      }
    });
    for (RuleInfo& info : all) {
      for (const rules::Field& field : info.fields)
        info.scale_names.push_back(std::string(field.name) + "_scale");
    }
    return all;
  }();
  return infos;
}

}  // namespace

std::span<const NamedRule> named_rules() {
  static const std::vector<NamedRule> names = [] {
    std::vector<NamedRule> all;
    for (const RuleInfo& rule : rule_infos()) {
      all.push_back({rule.name, &rule});
      for (const Alias& alias : aliases()) {
        if (alias.rule == rule.name) all.push_back({alias.name, &rule, alias.preset});
      }
    }
    return all;
  }();
  return names;
}

std::vector<std::string_view> rule_names() {
  std::vector<std::string_view> names;
  for (const NamedRule& rule : named_rules()) names.push_back(rule.name);
  return names;
}

RuleTraits rule_traits(std::string_view name) {
  const RuleInfo& rule = *find_rule(std::string(name)).rule;
  const bool projects = rule.matrix != nullptr && rule.matrix->inner != nullptr;
  RuleTraits traits = {.base = rule.name,
                       .projected = projects ? rule.matrix->inner : "",
                       .elementwise = rule.passes.size() == 1,
                       .adam = projects ? rule_traits(rule.matrix->inner).adam : rule.is_adam,
                       .global_sums = rule.global_sums};
  for (const rules::Access& pass : rule.passes) {
    if (pass.operation != std::string_view("step")) traits.operations.emplace_back(pass.operation);
  }
  return traits;
}

const NamedRule& find_rule(const Value& name) {
  static const std::vector<std::string_view> names = rule_names();
  constexpr std::pair<const char*, const char*> kRefused[] = {
      {"LBFGS", "evaluates the loss many times in a step"}, {"SparseAdam", "takes sparse gradients"}};
  for (const auto& [refused, why] : kRefused) {
    if (const auto* text = name.get_if<std::string>();
        text == nullptr || lowercase(*text) != lowercase(refused))
      continue;
    throw Error(std::string("schuss has no ") + refused + ", which " + why + ". Use torch.optim." + refused +
                ".");
  }
  return named_rules()[read_choice("rule", name, names)];
}

}  // namespace schuss
