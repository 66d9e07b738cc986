#include "recipe/settings.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "recipe/modifier_options.h"
#include "recipe/schedule.h"

namespace schuss {
namespace {

using rules::Bound;

constexpr std::string_view kSharedKeys[] = {"skip_nonfinite", "skip_sigma",    "skip_window",
                                            "loss_scale",     "metrics_every", "capturable"};

/// Those of Prodigy's options from which the estimate that its groups share is made.
constexpr std::string_view kEstimateKeys[] = {"d0", "d_coef", "growth_rate", "beta3"};

/// Options of other optimizers that change the arithmetic, and that no rule here has.
constexpr std::string_view kUnsupported[] = {"selective_updates", "differentiable", "wd_after_momentum",
                                             "inner_momentum"};

bool is_unsupported(std::string_view key) { return std::ranges::count(kUnsupported, key) > 0; }

Value read_loss_scale(const Value& value, LossScaleOptions& o) {
  constexpr Range kScale = {.low = 0x1p-126, .high = 0x1p127};
  const auto* text = value.get_if<std::string>();
  const bool by_name = text != nullptr && lowercase(*text) == "dynamic";
  if (!by_name && value.get_if<Dict>() == nullptr) {
    try {
      o.initial = static_cast<float>(read_number("loss_scale", value, kScale));
    } catch (const Error&) {
      throw Error("'loss_scale' must be a positive number, 'dynamic' or a dictionary, but is " +
                  value.repr() + ". None turns it off.");
    }
    return o.initial;
  }
  const Value definition = by_name ? Value(Dict()) : value;
  Fields fields("loss_scale", definition);
  fields.allow_only({"style", "initial", "window", "hysteresis", "consecutive_hysteresis", "min", "max"});
  constexpr LossScaleOptions kStyles[] = {
      {.dynamic = true, .initial = 0x1p32, .min = 1, .window = 1000, .hysteresis = 2},
      {.dynamic = true, .initial = 0x1p16, .min = 0, .window = 2000, .hysteresis = 1},
      {.dynamic = true, .initial = 0x1p16, .min = 1, .window = 1000, .hysteresis = 2, .lag = 1}};
  o = kStyles[fields.choice("style", {"megatron", "torch", "deepspeed"})];
  o.window = fields.count("window", {.low = 1}).value_or(o.window);
  o.hysteresis = fields.count("hysteresis", {.low = 1}).value_or(o.hysteresis);
  o.consecutive_hysteresis = fields.flag("consecutive_hysteresis", false);
  o.min = fields.number("min", {.low = 0}).value_or(o.min);
  o.max = fields.number("max", kScale).value_or(o.max);
  o.initial = fields.number("initial", kScale).value_or(lesser(o.initial, o.max));
  if (o.initial < o.min || o.initial > o.max) {
    throw Error("'loss_scale' starts at " + Value(o.initial).repr() +
                ", outside its 'min' and 'max'. Set 'initial' between them.");
  }
  return by_name ? Value("dynamic") : Value(fields.checked());
}

void read_threshold(OptionReader& option, std::string_view key, double& threshold) {
  option.custom(key, [&](const Value& value) -> Value {
    // An infinite threshold is the usual way to have the norm reported without clipping.
    if (value == Value(HUGE_VAL)) return threshold = HUGE_VAL;
    try {
      return threshold = read_number(key, value, {.low = 0, .open_low = true});
    } catch (const Error& error) {
      throw Error(error.what() + std::string(" None turns it off."));
    }
  });
}

Value read_fixed_fields(const Value& value, const NamedRule& rule) {
  const Names known = option_names(rule.name) + Names{"initial_lr"};
  List keys;
  const auto* list = value.get_if<List>();
  for (const Value& key : list != nullptr ? *list : List{value}) {
    keys.emplace_back(std::string(known[read_choice("fixed_fields", key, known)]));
  }
  return keys;
}

/// For an option that is true, false or one of `modes`, each of which turns it on too.
bool read_flag_or_mode(OptionReader& option, std::string_view key, const Names& modes) {
  const Value* given = option.find(key);
  const auto* text = given != nullptr ? given->get_if<std::string>() : nullptr;
  bool on = false;
  if (modes.empty() || text == nullptr) {
    option.flag(key, on);
    return on;
  }
  const Names words = Names{"false", "true"} + modes;
  option.custom(key, [&](const Value& value) -> Value {
    const int choice = read_choice(key, value, words);
    on = choice > 0;
    return choice < 2 ? Value(on) : Value(std::string(words[choice]));
  });
  return on;
}

void read_matrix_rule(OptionReader& option, Settings& s) {
  s.matrix = s.rule->matrix->make(option);
  s.record.options.set(s.matrix->sweeps);
  if (s.matrix->only_pointwise.empty()) return;
  const Options pointwise = std::exchange(s.matrix, nullptr)->only_pointwise;
  OptionReader reader(pointwise, pointwise);
  s.rule = find_rule(pointwise.at("rule")).rule;
  s.record.options = s.rule->read(reader);
}

void describe_rule(OptionReader& option, Settings& s, Range rates = {.low = 0}) {
  const RuleInfo& rule = *s.rule;
  GroupRecord& record = s.record;
  record.lr.value = rule.lr;
  record.weight_decay = rule.weight_decay;
  if (rule.lr == kUnset) {
    option.optional("lr", record.lr.value, rates);
  } else {
    option.number("lr", record.lr.value, rates);
  }
  option.number("weight_decay", record.weight_decay, rates);
  if (rule.matrix != nullptr) {
    read_matrix_rule(option, s);
  } else {
    record.options = rule.read(option);
  }
  record.rule = s.rule->id;
}

void describe_engine(OptionReader& option, Settings& s) {
  GroupRecord& record = s.record;
  option.flag("maximize", record.maximize);
  read_threshold(option, "max_grad_norm", record.max_grad_norm);
  read_threshold(option, "max_grad_norm_ratio", record.max_grad_norm_ratio);
  option.optional("grad_norm_beta", record.grad_norm_beta, Bound::kUpToOne);
  read_threshold(option, "max_grad_value", record.max_grad_value);

  for (int i = 0; i < GroupRecord::kSchedules; ++i) {
    option.custom(kScheduleKeys[i], [&](const Value& value) {
      s.schedules[i] = compile_schedule(kScheduleKeys[i], value);
      return checked_schedule(kScheduleKeys[i], value);
    });
  }

  constexpr std::string_view kMasters[] = {"auto", "split", "split8", "fp32", "stochastic", "none"};
  constexpr std::string_view kStateTypes[] = {"fp32", "bf16", "int8"};
  option.choice("master", s.master, kMasters);
  option.choice("state_dtype", s.state_dtype, kStateTypes);
  i64 seed = 0;
  option.count("seed", seed);
  record.seed = seed;

  SharedSettings().describe(option);
  option.custom(
      "fixed_fields", [&](const Value& value) { return read_fixed_fields(value, *s.named); }, List());
  const auto is_on = [&](const char* key, const Names& modes = {}) {
    const bool on = read_flag_or_mode(option, key, modes);
    if (on) s.host_option = key;
    return on;
  };
  is_on("main_grad");
  is_on("offload", {"overlap"});
  is_on("in_backward");
  const bool shard = is_on("shard");
  if (is_on("reduce_grads", {"overlap", "overlap_and_free"}) && !shard && option.find("shard") != nullptr) {
    throw Error("'reduce_grads' sends each gradient to the rank that updates it. Set 'shard' to true.");
  }
  describe_modifiers(option, s);
}

void check_keys(const Options& options, const NamedRule& rule) {
  for (const auto& [key, value] : options) {
    if (key != "rule" && !is_option(rule.name, key)) {
      throw Error("'" + key + "' is not an option of the rule '" + std::string(rule.name) + "'. " +
                  suggestion(key, option_names(rule.name)));
    }
    if (is_unsupported(key) && value != Value(false) && value != Value(0) && value != Value(0.0)) {
      throw Error("'" + key + "' is not supported. Remove it, or use an optimizer that has it.");
    }
  }
}

/// OLMo's choice: the larger of the rule's betas.
double default_norm_beta(const Options& options, const NamedRule& rule) {
  const Value* betas = OptionReader(options, rule_defaults(rule.name)).find("betas");
  if (betas == nullptr || betas->get_if<List>() == nullptr) return 0.95;
  double beta = 0;
  for (const Value& value : *betas->get_if<List>()) beta = greater(beta, read_number("betas", value));
  return beta;
}

void check_matrix_rules(std::span<const Settings* const> groups, bool capturable) {
  const Settings* unprojected = nullptr;
  bool projects = false;
  for (const Settings* group : groups) {
    if (group->matrix && group->matrix->needs_count && capturable) {
      throw Error("the rule '" + std::string(group->named->name) +
                  "' reads its step count from the GPU, so it cannot be captured in a CUDA graph. Leave "
                  "'capturable' out, or choose Muon or NorMuon.");
    }
    if (group->lacks_rank()) unprojected = group;
    projects |= group->matrix && group->rule->matrix->inner != nullptr;
  }
  if (unprojected != nullptr && !projects) unprojected->ask_for_rank();
}

const NamedRule& with_defaults(std::string_view rule) {
  const NamedRule& named = find_rule(std::string(rule));
  std::call_once(named.described, [&] {
    OptionReader option(named.preset, named.preset, &named.options);
    Settings settings;
    settings.rule = named.rule;
    describe_rule(option, settings);
    for (const auto& [key, value] : named.preset) {
      if (named.options.find(key) == nullptr) named.options[key] = value;
    }
    named.defaults = named.options;
    if (named.rule->matrix == nullptr || !named.rule->digest.empty()) return;
    for (const std::string_view key : matrix::opt_in_options()) named.defaults.erase(key);
  });
  return named;
}

}  // namespace

void Settings::ask_for_rank() const {
  throw Error("the rule '" + std::string(named->name) +
              "' has no 'rank', so it would project nothing. Give the matrices one, such as 128.");
}

void SharedSettings::describe(OptionReader& option) {
  option.custom("skip_nonfinite", [&](const Value& value) {
    skip_stated = true;
    return Value(skip_nonfinite = read_flag("skip_nonfinite", value));
  });
  option.optional("skip_sigma", skip_sigma, Bound::kPositive);
  option.count("skip_window", skip_window, {.low = 2, .high = History::kMaxWindow});
  option.custom("loss_scale", [&](const Value& value) {
    scales_loss = true;
    return read_loss_scale(value, loss_scale);
  });
  option.count("metrics_every", metrics_every);
  option.flag("capturable", capturable);
  if (skip_stated && !skip_nonfinite && (loss_scale.dynamic || skip_sigma != kUnset)) {
    throw Error(
        "a dynamic 'loss_scale' and 'skip_sigma' both have to skip non-finite gradients. Leave "
        "'skip_nonfinite' out.");
  }
  if (capturable && metrics_every > 1) {
    throw Error(
        "a captured step cannot gather metrics on some replays only. With 'capturable', set "
        "'metrics_every' to 0 or 1.");
  }
}

Settings::Settings(const Options& options, Dict* values)
    : named(&find_rule(options.at("rule"))), rule(named->rule) {
  check_keys(options, *named);
  OptionReader option(options, named->preset, values);
  // `values` is asked for where options are first stated; without it they may come from a scheduler.
  describe_rule(option, *this, values != nullptr ? Range{.low = 0} : kScheduledRange);
  describe_engine(option, *this);

  if (rule->sets_rate(record.options)) {
    record.lr.value = 1;
  } else if (record.lr.value == kUnset) {
    throw Error("'lr' is None, but with these options the rule does not pick a rate. Give 'lr' a value.");
  }
  check_modifiers(option, *this);
  if (record.max_grad_value != kUnset && clips_by_norm()) {
    throw Error(
        "'max_grad_value' excludes 'max_grad_norm' and 'max_grad_norm_ratio'. Clip by value or by norm.");
  }
  if (record.max_grad_norm_ratio != kUnset && record.grad_norm_beta == kUnset) {
    record.grad_norm_beta = default_norm_beta(options, *named);
  }
  for (const std::string_view key : kSharedKeys) {
    if (const Value* value = option.find(key); value != nullptr && !value->is_none()) shared[key] = *value;
  }
  if (!rule->global_sums) return;
  // Each group runs with its own value of these, so a default or None has to agree too.
  for (const std::string_view key : kEstimateKeys) {
    const Value* value = option.find(key);
    shared[key] = value != nullptr ? *value : rule_defaults(named->name).at(key);
  }
}

SharedSettings shared_settings(std::span<const Settings* const> groups) {
  Dict stated;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const auto& [key, value] : groups[i]->shared) {
      if (stated.find(key) == nullptr) stated[key] = value;
      const Value& known = stated.at(key);
      if (known == value || known.repr() == value.repr()) continue;
      throw Error("'" + key + "' holds for the whole optimizer, but is " + value.repr() + " in group " +
                  std::to_string(i) + " and " + known.repr() +
                  " in an earlier one. Give all groups one value.");
    }
  }
  const Dict none;
  OptionReader option(stated, none);
  SharedSettings shared;
  shared.describe(option);
  check_matrix_rules(groups, shared.capturable);
  return shared;
}

const Options& rule_options(std::string_view rule) { return with_defaults(rule).options; }

const Options& rule_defaults(std::string_view rule) { return with_defaults(rule).defaults; }

const Options& engine_defaults() {
  static const Options defaults = [] {
    const Dict none;
    Options values;
    OptionReader option(none, none, &values);
    Settings settings;
    describe_engine(option, settings);
    return values;
  }();
  return defaults;
}

bool is_engine_option(std::string_view key) {
  return engine_defaults().find(key) != nullptr || is_unsupported(key);
}

bool is_option(std::string_view rule, std::string_view key) {
  return rule_options(rule).find(key) != nullptr || is_engine_option(key);
}

Names option_names(std::string_view rule) { return keys_of(rule_options(rule)) + keys_of(engine_defaults()); }

Options checked_options(const Options& options) {
  Dict values;
  const Settings settings(options, &values);
  // Checked here and not at each step, since schedulers write a rate into every group.
  if (settings.rule->sets_rate(settings.record.options) && !values.at("lr").is_none()) {
    throw Error(
        "'lr' is given, but 'relative_step' picks the rate. Set 'relative_step' to false, or 'lr' to None.");
  }
  values["rule"] = std::string(settings.named->name);
  Options checked;
  for (const auto& entry : options) {
    if (const Value* value = values.find(entry.first)) checked[entry.first] = *value;
  }
  if (values.at("reduce_grads") != Value(false)) checked["shard"] = true;
  return checked;
}

}  // namespace schuss
