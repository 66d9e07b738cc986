#include "recipe/named_schedules.h"

#include <algorithm>
#include <cmath>

namespace schuss {
namespace {

/// The lengths of one named schedule, in the schedule's unit.
class Lengths {
 public:
  Lengths(Fields& fields, const ScheduleUnit& unit) : fields_(fields), unit_(unit) {}

  /// The one of `stem`_steps, `stem`_tokens and `stem`_fraction that is given.
  std::optional<double> find(const std::string& stem) {
    const std::optional<std::int64_t> steps = fields_.count(stem + "_steps");
    const std::optional<std::int64_t> tokens = fields_.count(stem + "_tokens");
    const std::optional<double> fraction = fields_.number(stem + "_fraction", {.low = 0, .high = 1});
    if (int{steps.has_value()} + int{tokens.has_value()} + int{fraction.has_value()} > 1) {
      fields_.refuse("gives '" + stem + "_...' in more than one unit. Keep one.");
    }
    if (fraction) return part_of_total(*fraction);
    if (tokens && !unit_.tokens) fields_.refuse("has '" + stem + "_tokens'. Add 'unit: tokens'.");
    if (tokens) return *tokens;
    if (!steps || !unit_.tokens) return steps;
    if (!unit_.tokens_after) {
      fields_.refuse("counts tokens, but has '" + stem + "_steps'. Use '" + stem +
                     "_tokens', or add 'tokens_per_step'.");
    }
    return unit_.tokens_after->at(*steps);
  }

  double total() {
    const std::optional<double> total = find("total");
    if (!total && unit_.tokens && !unit_.tokens_after)
      fields_.refuse("needs the length of the run. Add 'total_tokens'.", "total_tokens");
    if (!total)
      fields_.refuse("needs the length of the run. Add 'total_steps', or pass total_steps=.", "total_steps");
    if (*total == 0) fields_.refuse("has a run of length 0. Give it at least one step.");
    return *total;
  }

  double part_of_total(double fraction) { return std::nearbyint(fraction * total()); }

 private:
  Fields& fields_;
  const ScheduleUnit& unit_;
};

/// What follows the warm-up: a curve from 1 to `end`, whose position starts at 0 there.
struct Fall {
  Fields& fields;
  Lengths& lengths;
  double warmup, end;

  [[nodiscard]] double length() const { return std::max(0.0, lengths.total() - warmup); }
  [[nodiscard]] Dict shape(const char* name, double length) const {
    return {{"shape", name}, {"end", end}, {"length", length}};
  }
};

Value constant(const Fall& /*fall*/) { return 1.0; }

Value linear(const Fall& fall) { return fall.shape("linear", fall.length()); }

Value cosine(const Fall& fall) {
  const std::int64_t cycles = fall.fields.count("cycles", {.low = 1}).value_or(1);
  const double length = fall.length();
  Dict curve = fall.shape("cosine", length);
  if (cycles == 1 || length == 0) return curve;
  // Speeding the position up keeps restarts on whole numbers, where a period of length / cycles would not.
  curve["repeat"] = length;
  const Dict faster{{"shape", "linear"}, {"start", 0}, {"end", cycles}, {"length", 1}, {"hold", false}};
  return Dict{{"sequence", List{Dict{{"compose", List{curve, faster}}}, fall.end}}, {"milestones", length}};
}

Value polynomial(const Fall& fall) {
  Dict curve = fall.shape("polynomial", fall.length());
  curve["exponent"] = fall.fields.number("exponent", {.low = 0}).value_or(1);
  return curve;
}

Value inverse_sqrt(const Fall& fall) {
  const double timescale = fall.lengths.find("timescale").value_or(fall.warmup);
  if (timescale == 0) fall.fields.refuse("would fall at once. Give it a warm-up, or 'timescale_steps'.");
  return Dict{{"shape", "power"},    {"exponent", -0.5},    {"start", fall.end}, {"end", 1},
              {"length", timescale}, {"offset", timescale}, {"hold", false}};
}

Value wsd(const Fall& fall) {
  const double total = fall.lengths.total();
  const double decay = fall.lengths.find("decay").value_or(fall.lengths.part_of_total(0.1));
  if (decay > total) fall.fields.refuse("decays for longer than the whole run. Shorten the decay.");
  const int kind = fall.fields.choice("decay_shape", {"linear", "cosine", "1-sqrt"});
  Dict curve = fall.shape(kind == 0 ? "linear" : kind == 1 ? "cosine" : "power", decay);
  if (kind == 2) curve["exponent"] = 0.5;
  return Dict{{"sequence", List{1, curve}}, {"milestones", total - decay}, {"offset", fall.warmup}};
}

struct Named {
  std::string_view name;
  Value (*fall)(const Fall&);
  Names keys;
};

const std::vector<Named>& named_schedules() {
  static const std::vector<Named> table{
      {"constant", constant, {}},
      {"linear", linear, {"final_ratio"}},
      {"cosine", cosine, {"final_ratio", "cycles"}},
      {"polynomial", polynomial, {"final_ratio", "exponent"}},
      {"inverse_sqrt", inverse_sqrt, {"final_ratio", "timescale_steps", "timescale_tokens"}},
      {"wsd", wsd, {"final_ratio", "decay_steps", "decay_tokens", "decay_fraction", "decay_shape"}},
  };
  return table;
}

}  // namespace

Expansion expand_named(Fields& fields, const ScheduleUnit& unit, const Names& other_keys) {
  Names names;
  for (const Named& named : named_schedules()) names.push_back(named.name);
  const Named& named = named_schedules()[fields.choice("name", names)];
  const Names common{"name",        "warmup_steps", "warmup_tokens", "warmup_fraction",
                     "total_steps", "total_tokens", "initial_ratio"};
  fields.allow_only(common + named.keys + other_keys);

  Lengths lengths(fields, unit);
  const double warmup = lengths.find("warmup").value_or(0);
  const double start = fields.number("initial_ratio", {.low = 0}).value_or(0);
  const double end = fields.number("final_ratio", {.low = 0}).value_or(0);
  const Dict rise{{"shape", "linear"}, {"start", start}, {"end", 1}, {"length", warmup}};
  return {Dict{{"sequence", List{rise, named.fall({fields, lengths, warmup, end})}}}, lengths.find("total")};
}

bool set_named_length(Value& definition, const std::string& stem, std::int64_t steps, bool replace) {
  if (definition.get_if<Dict>() == nullptr) return false;
  Dict schedule = *definition.get_if<Dict>();
  bool found = schedule.find("name") != nullptr;
  if (found) {
    const Fields fields("", definition);
    const std::string keys[] = {stem + "_steps", stem + "_tokens", stem + "_fraction"};
    if (!replace && std::ranges::any_of(keys, [&](const auto& key) { return fields.has(key); })) return true;
    schedule.erase(keys[1]);
    schedule.erase(keys[2]);
    schedule[keys[0]] = steps;
  }
  for (const char* key : {"max", "product", "sum"}) {
    const Value* parts = schedule.find(key);
    if (parts == nullptr || parts->get_if<List>() == nullptr) continue;
    List changed = *parts->get_if<List>();
    for (Value& part : changed) found = set_named_length(part, stem, steps, replace) || found;
    schedule[key] = std::move(changed);
  }
  definition = std::move(schedule);
  return found;
}

}  // namespace schuss
