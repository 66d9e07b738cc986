#include "recipe/recipe.h"

#include <algorithm>
#include <map>

#include "recipe/named_schedules.h"
#include "recipe/schedule.h"
#include "recipe/settings.h"
#include "schuss/schedule.h"

namespace schuss {
namespace {

constexpr std::size_t kMaxEntries = 10'000;
/// DeepSpeed's limit on the elements of one expert group.
constexpr std::int64_t kExpertCap = 178'956'971;

constexpr std::string_view kRecipeKeys[] = {"groups",     "fallback",     "strict",
                                            "moe_groups", "infer_stacks", "per_head_muon"};
/// Those of them that have a meaning only under a matrix rule.
constexpr std::string_view kMatrixKeys[] = {"fallback", "infer_stacks", "per_head_muon"};

std::string read_rule(std::string_view key, const Value& value) {
  return std::string(find_rule(value, key).name);
}

Names top_level_keys(std::string_view rule) {
  return Names{"rule"} + option_names(rule) + Names(std::begin(kRecipeKeys), std::end(kRecipeKeys));
}

Names entry_keys() {
  return Selector::keys() + Names{"rule",    "lr_mult",   "wd_mult", "width_power", "tag",
                                  "exclude", "exclusive", "error",   "require"};
}

/// Whether a value that may also be a number is meant as true or false.
bool is_flag(const Value& value) {
  const auto* text = value.get_if<std::string>();
  if (text != nullptr) return text->find_first_of("0123456789") == std::string::npos || *text == "1";
  return value.get_if<bool>() != nullptr || value == Value(1);
}

/// A lone entry stands for a list of one.
List as_list(const Value& value) {
  if (const auto* list = value.get_if<List>()) return *list;
  return value.is_none() ? List{} : List{value};
}

void set_total_steps(Dict& data, std::int64_t steps) {
  const auto set = [&](Dict& options, bool top_level) {
    for (const std::string_view key : kScheduleKeys) {
      if (options.find(key) == nullptr || options[key].get_if<Dict>() == nullptr) continue;
      if (!set_named_length(options[key], "total", steps, top_level) && top_level && key == "schedule") {
        throw Error("'total_steps' cannot change a 'schedule' made of shapes. Change their lengths instead.");
      }
    }
  };
  const auto set_below = [&](Value& value) {
    if (value.get_if<Dict>() == nullptr) return;
    Dict options = *value.get_if<Dict>();
    set(options, false);
    value = std::move(options);
  };
  set(data, true);
  if (is_option(rule_of(data), "total_steps")) data["total_steps"] = steps;  // A user's rule may have it.
  if (data.find("fallback") != nullptr) set_below(data["fallback"]);
  if (data.find("groups") == nullptr) return;
  List entries = as_list(data["groups"]);
  std::ranges::for_each(entries, set_below);
  data["groups"] = std::move(entries);
}

void set_warmup_steps(Dict& data, std::int64_t steps) {
  if (data.find("schedule") == nullptr || data["schedule"].is_none()) {
    if (rule_defaults(rule_of(data)).find("warmup_steps") != nullptr) {
      data["warmup_steps"] = steps;
      return;
    }
    data["schedule"] = Dict{{"name", "constant"}};
  }
  if (!set_named_length(data["schedule"], "warmup", steps, true)) {
    throw Error("'warmup_steps' cannot change a 'schedule' made of shapes. Change their lengths instead.");
  }
}

Dict with_keywords(const Dict& given, Dict keywords) {
  const auto take = [&](std::string_view key) {
    Value value = std::move(keywords[key]);
    keywords.erase(key);
    return value;
  };
  const Value rule = take("rule");
  const Value total_steps = take("total_steps");
  const Value warmup_steps = take("warmup_steps");
  const List more_entries = as_list(take("groups"));

  Dict data{{"rule", Value()}};
  data.update(given);
  if (data["rule"].is_none()) data["rule"] = rule.is_none() ? Value("adamw") : rule;
  data["rule"] = read_rule("rule", data["rule"]);
  if (!rule.is_none()) keywords["rule"] = read_rule("rule", rule);
  if (!rule.is_none() && names_matrix_rule(data) && !names_matrix_rule(keywords)) {
    for (const std::string_view key : kMatrixKeys) data.erase(key);
  }
  data = overlaid(data, keywords);
  Fields("keywords", keywords)
      .allow_only(top_level_keys(rule_of(data)) + Names{"total_steps", "warmup_steps"});

  if (!more_entries.empty()) {
    List entries = as_list(data["groups"]);
    entries.insert(entries.end(), more_entries.begin(), more_entries.end());
    data["groups"] = std::move(entries);
  }
  if (!warmup_steps.is_none()) set_warmup_steps(data, read_count("warmup_steps", warmup_steps));
  if (!total_steps.is_none()) set_total_steps(data, read_count("total_steps", total_steps, {.low = 1}));
  return data;
}

class RecipeChecker {
 public:
  CheckedRecipe check(const Value& data) {
    Fields fields("", data);
    const std::string& rule = rule_of(fields.given());
    const Names known = Names{"rule"} + option_names(rule);
    for (const std::string key : {"total_steps", "warmup_steps"}) {
      if (fields.has(key) && !contains(known, key))
        fields.refuse("has '" + key + "'. Move it into 'schedule'.");
    }
    fields.allow_only(top_level_keys(rule));
    recipe_.options = checked_options(options_in(fields, known));
    for (const auto& [key, value] : recipe_.options) fields.keep(key, value);
    by_rule_[rule] = recipe_.options;
    if (names_matrix_rule(recipe_.options)) {
      const Dict stated = read_fallback(fields.has("fallback") ? *fields.find("fallback") : Dict());
      if (fields.has("fallback")) fields.keep("fallback", stated);
    }
    for (const std::string_view key : kMatrixKeys) {
      if (recipe_.fallback || !fields.has(key)) continue;
      fields.refuse("has '" + std::string(key) + "', which is for a matrix rule, but its rule '" + rule +
                    "' takes every parameter. Leave it out.");
    }
    recipe_.infers_stacks = fields.flag("infer_stacks", true);
    recipe_.per_head = fields.flag("per_head_muon", false);

    recipe_.strict = fields.flag("strict", true);
    if (const Value* cap = fields.find("moe_groups"); cap && !is_flag(*cap)) {
      recipe_.expert_cap = fields.count("moe_groups").value_or(0);
    } else if (fields.flag("moe_groups", false)) {
      recipe_.expert_cap = kExpertCap;
    }

    if (fields.has("groups")) {
      const List entries = as_list(*fields.find("groups"));
      if (entries.size() > kMaxEntries) throw Error("'groups' has more than 10,000 entries. Merge some.");
      List checked;
      for (const Value& entry : entries) {
        checked.emplace_back(read_entry(fields.name("groups", checked.size()), entry));
      }
      fields.keep("groups", std::move(checked));
    }
    recipe_.data = fields.checked();
    return std::move(recipe_);
  }

 private:
  /// A none stays, since it turns off what an earlier value turned on.
  static Options options_in(const Fields& fields, const Names& keys) {
    Options options;
    for (const auto& [key, value] : fields.given()) {
      const bool is_schedule = std::ranges::count(kScheduleKeys, key) > 0;
      if (contains(keys, key)) options[key] = is_schedule ? checked_schedule(fields.name(key), value) : value;
    }
    return options;
  }

  Dict read_fallback(const Value& value) {
    Fields fields("fallback", value);
    const std::string rule = fields.has("rule") ? read_rule("fallback.rule", *fields.find("rule")) : "adamw";
    fields.allow_only(Names{"rule"} + option_names(rule));
    const Options stated = options_in(fields, option_names(rule));
    Options options = overlaid(recipe_.options, {{"rule", rule}});
    if (names_matrix_rule(options))
      fields.refuse("has the matrix rule '" + rule + "'. Choose a pointwise one.");
    if (options["lr"].is_none()) options.erase("lr");
    options.update(stated);
    try {
      options = checked_options(options);
    } catch (const Error& error) {
      throw Error(std::string("In 'fallback': ") + error.what());
    }
    for (const auto& entry : fields.given()) fields.keep(entry.first, options.at(entry.first));
    recipe_.fallback = by_rule_[rule] = options;
    return fields.checked();
  }

  Dict read_entry(const std::string& name, const Value& value) {
    Fields fields(name, value);
    std::optional<std::string> rule;
    if (fields.has("rule")) rule = read_rule(fields.name("rule"), *fields.find("rule"));
    Names option_keys = rule ? keys_of(rule_options(*rule)) : Names{};
    for (const auto& [earlier, options] : by_rule_) {
      for (const auto& option : rule_options(earlier)) {
        if (!rule && !contains(option_keys, option.first)) option_keys.push_back(option.first);
      }
    }
    option_keys = option_keys + keys_of(engine_defaults());
    fields.allow_only(entry_keys() + option_keys);

    Entry entry{.name = name,
                .selector = Selector::read(fields, recipe_.tags),
                .options = options_in(fields, option_keys),
                .lr_mult = fields.number("lr_mult", {.low = 0}),
                .wd_mult = fields.number("wd_mult", {.low = 0}),
                .width_power = fields.number("width_power", {.low = -2, .high = 2}),
                .tags = fields.texts("tag"),
                .exclusive = fields.flag("exclusive", false),
                .require = static_cast<Entry::Require>(fields.choice("require", {"each", "any", "none"}))};
    if (fields.has("exclude")) entry.exclude = fields.flag("exclude", false);
    for (const std::string& line : fields.texts("error")) entry.error = entry.error.value_or("") + line;
    if (rule) entry.options["rule"] = *rule;
    check_options(entry);
    for (const auto& [key, option] : entry.options) fields.keep(key, option);
    add_tags(recipe_.tags, entry.tags);
    recipe_.entries.push_back(std::move(entry));
    return fields.checked();
  }

  /// Which earlier entries an entry will meet depends on the model. So its options are accepted here if they
  /// suit the top level or what entries have made of any rule; the planner checks each real combination.
  void check_options(Entry& entry) {
    std::vector<Options> bases{recipe_.options};
    for (const auto& [rule, options] : by_rule_) bases.push_back(options);
    std::vector<Error> errors;
    for (const Options& base : bases) {
      try {
        const Options merged = checked_options(overlaid(base, entry.options));
        for (const std::string_view key : keys_of(entry.options)) entry.options[key] = merged.at(key);
        Options& made = by_rule_[rule_of(merged)];
        made.update(entry.options);
        made = overlaid(merged, made);
        return;
      } catch (const Error& error) {
        errors.push_back(error);
      }
    }
    throw Error("In '" + entry.name + "': " + errors[0].what());
  }

  CheckedRecipe recipe_;
  std::map<std::string, Options> by_rule_;
};

}  // namespace

Names recipe_keys() { return entry_keys() + Names(std::begin(kRecipeKeys), std::end(kRecipeKeys)); }

const std::string& rule_of(const Options& options) { return *options.at("rule").get_if<std::string>(); }

bool names_matrix_rule(const Options& options) {
  return find_rule(options.at("rule")).rule->matrix != nullptr;
}

Options overlaid(Options options, const Options& changes) {
  if (const Value* rule = changes.find("rule"); rule != nullptr && *rule != options.at("rule")) {
    for (const auto& [key, value] : rule_options(rule_of(options))) {
      if (key == "lr" || key == "weight_decay" || engine_defaults().find(key) != nullptr) continue;
      options.erase(key);
      if (const Value* fixed = options.find("fixed_fields");
          fixed && !is_option(find_rule(*rule).name, key)) {
        List kept = as_list(*fixed);
        std::erase(kept, Value(key));
        options["fixed_fields"] = std::move(kept);
      }
    }
  }
  options.update(changes);
  return options;
}

void add_tags(std::vector<std::string>& all, const std::vector<std::string>& tags) {
  for (const std::string& tag : tags) {
    if (std::ranges::count(all, tag) == 0) all.push_back(tag);
  }
}

Recipe::Recipe(const Dict& data, const Dict& keywords)
    : checked_(std::make_shared<CheckedRecipe>(RecipeChecker().check(with_keywords(data, keywords)))) {}

const Dict& Recipe::to_dict() const { return checked_->data; }

const Options& Recipe::options() const { return checked_->options; }

double Recipe::lr_at(std::int64_t updates, std::optional<std::int64_t> tokens_per_step) const {
  const std::optional<double> lr = scheduled_value(options(), "lr", updates, tokens_per_step);
  if (!lr) throw Error("The recipe has no 'lr': its rule '" + rule_of(options()) + "' finds its own rate.");
  return *lr;
}

std::optional<double> scheduled_value(const Options& options, std::string_view key, std::int64_t updates,
                                      std::optional<std::int64_t> tokens_per_step) {
  constexpr std::string_view kScheduled[] = {"lr", "weight_decay", "max_grad_norm", "max_grad_norm_ratio"};
  const int which = read_choice("key", std::string(key), kScheduled);
  const Value* value = options.find(kScheduled[which]);
  if (value == nullptr) value = rule_defaults(read_rule("rule", options.at("rule"))).find(kScheduled[which]);
  if (value == nullptr || value->is_none()) return std::nullopt;
  const std::string_view schedule_key = kScheduleKeys[std::min(which, 2)];
  const Value* definition = options.find(schedule_key);
  const Schedule schedule(definition != nullptr ? *definition : Value(), schedule_key);
  return read_number(key, *value) * schedule.at(updates, tokens_per_step);
}

std::optional<std::int64_t> horizon_of(const Options& options) {
  std::optional<std::int64_t> latest;
  for (const std::string_view key : kScheduleKeys) {
    if (const Value* definition = options.find(key))
      latest = std::max(latest, Schedule(*definition).horizon());
  }
  return latest;
}

}  // namespace schuss
