#include "recipe/user_rules.h"

#include <cmath>

#include "matrix/user_rule.h"
#include "options/user_options.h"
#include "recipe/recipe.h"
#include "recipe/settings.h"
#include "registry/describe.h"

namespace schuss {
namespace {

/// What the host has to know of every traced rule.
struct Traced : rules::Rule {
  static constexpr const char* kName = nullptr;
  struct Options {
    double numbers[sizeof(RuleOptions) / sizeof(double)];
  };
  static bool decays_by_keep(const Options& /*options*/) { return true; }
  using Passes = TypeList<>;
};

std::size_t number_count(const detail::UserOption& option) {
  const auto* list = option.default_value.get_if<List>();
  return list != nullptr ? list->size() : 1;
}

double as_number(const detail::UserOption& option, const Value& value) {
  if (value.is_none()) return NAN;
  if (!option.choices.empty())
    return double(std::ranges::find(option.choices, value) - option.choices.begin());
  const auto* flag = value.get_if<bool>();
  return flag != nullptr ? double(*flag) : *value.get_if<double>();
}

RuleOptions read_numbers(OptionReader& reader, const std::vector<detail::UserOption>& options) {
  Traced::Options own = {};
  double* next = own.numbers;
  for (const detail::UserOption& option : options) {
    const Value value = read_user_option(reader, option);
    const auto* list = value.get_if<List>();
    for (std::size_t i = 0; i < number_count(option); ++i)
      *next++ = as_number(option, list != nullptr ? (*list)[i] : value);
  }
  RuleOptions opaque = {};
  opaque.set(own);
  return opaque;
}

void check_limits(const detail::UserRule& user) {
  std::size_t numbers = 0;
  for (const detail::UserOption& option : user.options) numbers += number_count(option);
  if (constexpr std::size_t kMost = sizeof(Traced::Options) / sizeof(double); numbers > kMost) {
    throw Error("the options hold " + std::to_string(numbers) + " numbers, but a rule has room for " +
                std::to_string(kMost) + ". Make those that you do not tune constants.");
  }
  if (user.fields.size() > rules::kMaxFields) {
    throw Error("there are " + std::to_string(user.fields.size()) + " states, but a rule has room for " +
                std::to_string(rules::kMaxFields) + ". Drop one, or use @schuss.matrix_rule.");
  }
}

/// Throws Error if the engine or a recipe has a use for the name of one of the options or states.
void check_user_names(const Names& options, const Names& states) {
  const Names keys_of_groups = {
      "params", "param_names",    "initial_lr", "foreach",      "fused", "train_mode", "progress",
      "step",   "format_version", "lr",         "weight_decay", "tags",  "moe",        "name"};
  for (const std::string_view name : options) {
    if (!contains(keys_of_groups + recipe_keys(), name) && !is_engine_option(name)) continue;
    throw Error("the option '" + std::string(name) +
                "' has a name that groups or recipes use for something else. Rename it.");
  }
  const Names our_states = {"step",        "started",       "grad_norm_exp_avg", "hyperball_R", "ema_params",
                            "ema_started", "master_weight", "weight_remainder",  "param",       "grad",
                            "update"};
  for (const std::string_view name : states) {
    if (!contains(our_states, name) && !name.starts_with("part") && !name.ends_with("_scale")) continue;
    throw Error(
        "the state '" + std::string(name) +
        "' has a name that the engine keeps for its own state and metrics, as it does those that start "
        "with 'part' or end in '_scale'. Rename it.");
  }
}

}  // namespace

void register_user_rule(const detail::UserRule& user, RuleInfo rule) {
  Names options;
  Names states;
  const Dict none;
  OptionReader defaults(none, none);
  for (const detail::UserOption& option : user.options) {
    options.push_back(option.name);
    read_user_option(defaults, option);
  }
  for (const detail::UserField& field : user.fields) states.push_back(field.name);
  check_user_names(options, states);
  rule.name = matrix::interned(lowercase(user.name));
  rule.lr = read_number("lr", user.lr, {.low = 0});
  rule.weight_decay = read_number("weight_decay", user.weight_decay, {.low = 0});
  rule.origin = user.origin;
  rule.digest = user.digest;
  add_rule(std::move(rule));
}

void register_header_rule(RuleInfo rule, const char* header, RuleCode code) {
  const Dict none;
  Dict defaults;
  OptionReader reader(none, none, &defaults);
  rule.read(reader);
  Names states(rule.scalars.begin(), rule.scalars.end());
  states.insert(states.end(), rule.lines.begin(), rule.lines.end());
  for (const rules::Field& field : rule.fields) states.emplace_back(field.name);
  check_user_names(keys_of(defaults), states);
  rule.name = matrix::interned(lowercase(rule.name));
  rule.origin = header;
  rule.code = std::make_shared<RuleCode>(std::move(code));
  add_rule(std::move(rule));
}

void detail::register_traced_rule(const UserRule& user, const TracedCode& code) {
  check_limits(user);
  RuleInfo rule = describe_rule<Traced>(0);
  std::ranges::transform(user.fields, std::back_inserter(rule.fields), matrix::field_of);
  for (const auto& [grad, reads, writes, sums] : code.passes)
    rule.passes.push_back({.grad = grad, .reads = reads, .writes = writes, .sums = sums});
  rule.read = [options = user.options](OptionReader& reader) { return read_numbers(reader, options); };
  rule.set_scheduled = [momentum = code.momentum, beta2 = code.beta2](
                           RuleOptions& opaque, GroupRecord::Schedule which, double value) {
    const int position = which == GroupRecord::kMomentum ? momentum : beta2;
    if (position < 0) return false;
    auto own = opaque.get<Traced::Options>();
    own.numbers[position] = value;
    opaque.set(own);
    return true;
  };
  rule.reads_shape = code.reads_shape;
  rule.reads_ndim = code.reads_ndim;
  rule.code = std::make_shared<RuleCode>(RuleCode{code.type, code.text});
  register_user_rule(user, std::move(rule));
}

}  // namespace schuss
