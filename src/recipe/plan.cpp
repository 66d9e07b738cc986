#include "schuss/plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "recipe/recipe.h"
#include "recipe/roles.h"
#include "recipe/selection.h"
#include "recipe/settings.h"

namespace schuss {
namespace {

using Parameters = std::span<const ParameterInfo>;

/// The first few, for a message.
std::string some_names(const std::vector<std::size_t>& members, Parameters parameters) {
  const std::size_t shown = std::min<std::size_t>(3, members.size());
  std::string text;
  for (std::size_t i = 0; i < shown; ++i) {
    text += (i > 0 ? ", '" : "'") + parameters[members[i]].name + "'";
  }
  const std::size_t rest = members.size() - shown;
  return rest > 0 ? text + " and " + std::to_string(rest) + " more" : text;
}

/// The entry that leaves the group out, if one does.
const Entry* excluder(const PlannedGroup& group, const CheckedRecipe& recipe) {
  const Entry* found = nullptr;
  for (const std::size_t position : group.entries) {
    const Entry& entry = recipe.entries[position];
    if (entry.exclude) found = *entry.exclude ? &entry : nullptr;
  }
  return found;
}

void check_objections(const PlannedGroup& group, const CheckedRecipe& recipe) {
  const Entry* owner = nullptr;
  for (const std::size_t position : group.entries) {
    const Entry& entry = recipe.entries[position];
    if (entry.error) throw Error(*entry.error);
    if (!entry.exclusive) continue;
    if (owner != nullptr) {
      throw Error("'" + owner->name + "' and '" + entry.name + "' may not overlap. Narrow one of them.");
    }
    owner = &entry;
  }
}

void multiply(PlannedGroup& group, const CheckedRecipe& recipe, std::optional<double> Entry::*multiplier,
              const std::string& label, const std::string& key, std::optional<double> product = {}) {
  for (const std::size_t position : group.entries) {
    if (const auto& factor = recipe.entries[position].*multiplier) product = product.value_or(1) * *factor;
  }
  if (!product) return;
  if (group.options.at(key).is_none())
    throw Error("'" + label + "' has no '" + key + "' to multiply. Set one.");
  group.options[key] = read_number(key, group.options.at(key)) * *product;
  group.labels[label] = *product;
}

/// What the members of a group have in common besides their entries.
struct Kind {
  bool gets_matrix_rule = false;
  MatrixForm form = MatrixForm::none;  ///< None too where it has no bearing.
  std::optional<double> width_factor = {};
  std::int64_t heads = 0;  ///< Under "per_head_muon".

  bool operator<(const Kind& other) const {
    return std::tie(gets_matrix_rule, form, width_factor, heads) <
           std::tie(other.gets_matrix_rule, other.form, other.width_factor, other.heads);
  }
};

/// Stack::no where the recipe has decided: by a rule, by an option that only the fallback has, or by
/// excluding the parameter.
Stack undecided_stack(const ParameterInfo& parameter, Role role, const std::vector<std::size_t>& entries,
                      const CheckedRecipe& recipe) {
  const Stack stack = recipe.fallback && recipe.infers_stacks ? as_stack(parameter, role) : Stack::no;
  if (stack == Stack::no || excluder({.entries = entries}, recipe) != nullptr) return Stack::no;
  for (const std::size_t position : entries) {
    for (const auto& [key, value] : recipe.entries[position].options) {
      if (key == "rule" || !is_option(rule_of(recipe.options), key)) return Stack::no;
    }
  }
  return stack;
}

std::string about_unclear_stacks(const std::vector<std::size_t>& members, Parameters parameters,
                                 const CheckedRecipe& recipe) {
  const ParameterInfo& first = parameters[members[0]];
  const std::string& rule = rule_of(recipe.options);
  const std::string& fallback = rule_of(*recipe.fallback);
  return "The rule '" + rule + "' leaves " + some_names(members, parameters) + " to '" + fallback +
         "', since it is not clear which matrices a shape such as " + first.shape.repr() +
         " holds. For a stack of [outputs, inputs] matrices, add the entry {match: '" + first.name +
         "', rule: " + rule + ", flatten: false} to 'groups'; 'flatten: true' makes one matrix of it. " +
         "An entry with 'rule: " + fallback + "' ends this warning.";
}

Kind kind_of(const ParameterInfo& parameter, MatrixForm form, const std::vector<std::size_t>& entries,
             const CheckedRecipe& recipe) {
  const Shape& shape = parameter.shape;
  const double width = shape.size() == 0 ? 1 : std::max(1.0, double(shape[shape.size() - 1]));
  Kind kind{.gets_matrix_rule = recipe.fallback && form != MatrixForm::none};
  bool is_guess = kind.gets_matrix_rule && parameter.module_classes.empty() && !parameter.role;
  for (const std::size_t position : entries) {
    const Entry& entry = recipe.entries[position];
    if (entry.width_power)
      kind.width_factor = kind.width_factor.value_or(1) * std::pow(width, *entry.width_power);
    if (entry.exclude.value_or(false)) is_guess = false;
    if (entry.options.find("rule") == nullptr) continue;
    kind.gets_matrix_rule = names_matrix_rule(entry.options);
    is_guess = false;
  }
  if (is_guess) {
    throw Error("The rule '" + rule_of(recipe.options) + "' is for the matrices of hidden layers, but '" +
                parameter.name + "' could be an embedding, as the module that owns it is not known. " +
                "Pass the model itself, not its parameters.");
  }
  if (recipe.fallback || kind.gets_matrix_rule) kind.form = form;
  if (recipe.per_head && kind.gets_matrix_rule) kind.heads = parameter.attention_heads;
  return kind;
}

/// The options that the recipe states for a group. Under a matrix rule, the entries settle whether the top
/// level or the fallback lies below them.
Options stated_options(const PlannedGroup& group, const CheckedRecipe& recipe, const Kind& kind) {
  const auto base = [&](bool is_matrix) { return is_matrix ? recipe.options : *recipe.fallback; };
  Options stated =
      recipe.fallback ? Options{{"rule", rule_of(base(kind.form != MatrixForm::none))}} : recipe.options;
  for (const std::size_t position : group.entries) {
    stated = overlaid(std::move(stated), recipe.entries[position].options);
  }
  if (recipe.fallback) stated = overlaid(base(kind.gets_matrix_rule), stated);
  if (!kind.gets_matrix_rule) return stated;

  using enum MatrixForm;
  const auto unless_stated = [&](std::string_view key, bool value) {
    if (stated[key].is_none()) stated[key] = value;
  };
  if (kind.form == transposed || kind.form == transposed_stack) unless_stated("transposed", true);
  if (kind.form == stack || kind.form == transposed_stack) unless_stated("flatten", false);
  if (kind.form == kernel) unless_stated("flatten", true);
  if (kind.heads > 0 && stated.find("split_sizes") == nullptr && stated.find("num_heads") == nullptr)
    stated["num_heads"] = kind.heads;
  return stated;
}

void resolve_options(PlannedGroup& group, const CheckedRecipe& recipe, const Kind& kind) {
  const Options stated = stated_options(group, recipe, kind);
  std::vector<std::string> tags;
  for (const std::size_t position : group.entries) add_tags(tags, recipe.entries[position].tags);
  if (const Settings settings(stated); settings.lacks_rank()) settings.ask_for_rank();
  group.options = {{"rule", rule_of(stated)}};
  // An engine option that the top-level rule's name implies, as adam8bit does, holds for all groups.
  for (const auto& [key, value] : rule_defaults(rule_of(recipe.options))) {
    if (engine_defaults().find(key) != nullptr) group.options[key] = value;
  }
  group.options.update(rule_defaults(rule_of(stated)));
  group.options.update(checked_options(stated));
  multiply(group, recipe, &Entry::lr_mult, "lr_mult", "lr", kind.width_factor);
  multiply(group, recipe, &Entry::wd_mult, "wd_mult", "weight_decay");
  if (!tags.empty()) group.labels["tags"] = List(tags.begin(), tags.end());
}

/// Runs `work` on a group, and says in its errors which parameters and entries the group consists of.
template <class Work>
void in_context(const PlannedGroup& group, const CheckedRecipe& recipe, Parameters parameters, Work work) {
  try {
    work();
  } catch (const Error& error) {
    std::string entries;
    for (const std::size_t position : group.entries) {
      entries += (entries.empty() ? ", selected by " : ", ") + recipe.entries[position].name;
    }
    throw Error("For " + some_names(group.members, parameters) + entries + ": " + error.what());
  }
}

/// Moves experts to groups of their own, after all others.
void split_experts(std::vector<PlannedGroup>& groups, Parameters parameters, std::int64_t cap) {
  std::vector<PlannedGroup> added;
  for (PlannedGroup& source : groups) {
    // Sorted by name, so that every rank makes its groups in the same order.
    std::map<std::string, std::vector<std::size_t>> experts;
    for (const std::size_t member : std::exchange(source.members, {})) {
      const std::optional<std::string>& name = parameters[member].expert_group;
      (name ? experts[*name] : source.members).push_back(member);
    }
    for (const auto& [name, members] : experts) {
      PlannedGroup empty{.options = source.options, .labels = source.labels, .entries = source.entries};
      empty.labels.update({{"moe", true}, {"name", name}});
      std::int64_t room = -1;
      for (const std::size_t member : members) {
        const std::int64_t elements = parameters[member].shape.elements();
        if (elements > room) {
          added.push_back(empty);
          room = cap;
        }
        added.back().members.push_back(member);
        room -= elements;
      }
    }
  }
  std::erase_if(groups, [](const PlannedGroup& group) { return group.members.empty(); });
  groups.insert(groups.end(), added.begin(), added.end());
}

/// A clause, to follow "because".
std::string why_rule(const PlannedGroup& group, Role role, const CheckedRecipe& recipe) {
  const Entry* last = nullptr;
  for (const std::size_t position : group.entries) {
    if (recipe.entries[position].options.find("rule") != nullptr) last = &recipe.entries[position];
  }
  if (last != nullptr) return "the recipe's " + last->name + " selects the tensor and names that rule";
  if (!recipe.fallback) return "that is the recipe's rule";
  const std::string& top = rule_of(recipe.options);
  if (rule_of(group.options) == top) return "the recipe gives it to the matrices of hidden layers";
  return "that is the fallback, and " + top +
         (role == Role::matrix || role == Role::expert ? " finds no layer's matrix in a tensor of this shape"
                                                       : " is only for the roles matrix and expert");
}

void measure(PlannedGroup& group, Parameters parameters) {
  // A model has few distinct shapes, however many tensors it has.
  std::map<std::pair<DType, std::vector<std::int64_t>>, std::int64_t> bytes_by_kind;
  for (const std::size_t member : group.members) {
    const ParameterInfo& info = parameters[member];
    const auto [known, is_new] =
        bytes_by_kind.try_emplace({info.dtype, {info.shape.begin(), info.shape.end()}});
    if (is_new) {
      for (const StateSpec& state : state_specs(group.options, info.dtype, info.shape)) {
        known->second += state.shape.elements() * static_cast<std::int64_t>(size_of(state.dtype));
      }
    }
    group.elements += info.shape.elements();
    group.state_bytes += known->second;
  }
}

}  // namespace

Plan plan(const Recipe& recipe, Parameters parameters, const Predicates& predicates) {
  const CheckedRecipe& checked = recipe.checked();
  const std::vector<FoundRole> roles = roles_of(parameters);
  Plan result;
  for (const FoundRole& found : roles) result.roles.push_back(found.role);
  Selection selection(checked, parameters, predicates);

  std::vector<PlannedGroup> groups;
  std::vector<Kind> kinds;
  std::vector<std::size_t> unclear_stacks;
  std::map<std::pair<std::vector<std::size_t>, Kind>, std::size_t> group_by_entries;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (const std::optional<std::size_t>& first = parameters[i].tied_to) {
      result.left_out.push_back({i, "tied to " + parameters[*first].name});
      continue;
    }
    const std::vector<std::size_t> entries = selection.entries_for(i, result.roles[i]);
    if (!parameters[i].trainable) {
      result.left_out.push_back({i, "frozen"});
      continue;
    }
    const Stack stack = undecided_stack(parameters[i], result.roles[i], entries, checked);
    if (stack == Stack::perhaps) unclear_stacks.push_back(i);
    const MatrixForm form =
        stack == Stack::clearly ? MatrixForm::stack : matrix_form(parameters[i], result.roles[i]);
    const Kind kind = kind_of(parameters[i], form, entries, checked);
    const auto [found, is_new] = group_by_entries.try_emplace({entries, kind}, groups.size());
    if (is_new) {
      groups.push_back({.entries = entries});
      kinds.push_back(kind);
    }
    groups[found->second].members.push_back(i);
  }
  if (groups.empty()) throw Error("The model has no trainable parameter. Unfreeze at least one.");
  result.warnings = selection.warnings();
  if (checked.fallback && std::ranges::none_of(kinds, &Kind::gets_matrix_rule)) {
    result.warnings.push_back("No parameter gets the rule '" + rule_of(checked.options) +
                              "', which is for the matrices of hidden layers. Give it some in 'groups'.");
  }
  if (!unclear_stacks.empty())
    result.warnings.push_back(about_unclear_stacks(unclear_stacks, parameters, checked));
  if (checked.per_head && std::ranges::none_of(parameters, &ParameterInfo::attention_heads)) {
    throw Error(
        "'per_head_muon' is set, but no query, key or value projection has the heads that the model's "
        "'config' states. Leave it out, and give 'num_heads' to those matrices in 'groups'.");
  }

  for (PlannedGroup& group : groups) {
    if (const Entry* entry = excluder(group, checked)) {
      for (const std::size_t member : group.members) {
        result.left_out.push_back({member, "excluded by " + entry->name});
      }
      continue;
    }
    in_context(group, checked, parameters, [&] {
      check_objections(group, checked);
      resolve_options(group, checked, kinds[&group - groups.data()]);
    });
    result.groups.push_back(std::move(group));
  }
  if (result.groups.empty())
    throw Error("The recipe excludes every parameter. Narrow its 'exclude' entries.");
  std::ranges::sort(result.left_out, {}, &Plan::LeftOut::parameter);

  if (checked.expert_cap > 0) split_experts(result.groups, parameters, checked.expert_cap);
  for (PlannedGroup& group : result.groups) {
    in_context(group, checked, parameters, [&] { measure(group, parameters); });
    for (const std::size_t member : group.members) {
      const auto& [role, reason] = roles[member];
      group.reasons.push_back("The role is " + std::string(name_of(role)) + ", because " + reason +
                              ". The rule is " + rule_of(group.options) + ", because " +
                              why_rule(group, role, checked) + ".");
    }
  }
  return result;
}

}  // namespace schuss
