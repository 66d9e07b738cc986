#include "recipe/selection.h"

#include <algorithm>
#include <set>

namespace schuss {

Selection::Selection(const CheckedRecipe& recipe, std::span<const ParameterInfo> parameters,
                     const Predicates& predicates)
    : recipe_(recipe), parameters_(parameters) {
  const Names tags(recipe.tags.begin(), recipe.tags.end());
  for (const auto& [tag, predicate] : predicates) {
    if (contains(tags, tag)) continue;
    throw Error(
        "'predicates' has the tag '" + tag + "', which no entry of the recipe gives. " +
        (tags.empty() ? "Add one, such as {tag: " + tag + ", lr_mult: 0.1}." : suggestion(tag, tags)));
  }
  for (const Entry& entry : recipe.entries) {
    const Predicates::mapped_type*& predicate = predicates_.emplace_back(nullptr);
    for (const auto& [tag, test] : predicates) {
      if (std::ranges::count(entry.tags, tag) == 0) continue;
      if (predicate != nullptr) throw Error("'" + entry.name + "' has two tags with a predicate. Split it.");
      predicate = &test;
    }
    std::vector<Demand>& demands = demands_.emplace_back();
    if (predicate != nullptr || entry.require == Entry::none) continue;
    for (const Glob& glob : entry.selector.match) demands.push_back({&glob, false});
    for (const Glob& glob : entry.selector.module) demands.push_back({&glob, true});
  }
}

std::vector<std::size_t> Selection::entries_for(std::size_t parameter, Role role) {
  const ParameterInfo& info = parameters_[parameter];
  const Demand::Met met = info.trainable ? Demand::trainable : Demand::frozen;
  std::vector<std::size_t> selected;
  std::vector<std::string> tags;
  for (std::size_t i = 0; i < recipe_.entries.size(); ++i) {
    const Entry& entry = recipe_.entries[i];
    const bool holds = predicates_[i] != nullptr ? info.trainable && (*predicates_[i])(parameter)
                                                 : entry.selector.holds({info, role, tags});
    if (!holds) continue;
    selected.push_back(i);
    add_tags(tags, entry.tags);
    for (Demand& demand : demands_[i]) {
      if (demand.met >= met) continue;
      const Glob& glob = *demand.glob;
      const bool fits = demand.on_module ? glob.fits_any(info.module_classes) : glob.fits(info.name);
      if (fits || entry.require == Entry::any) demand.met = met;
    }
  }
  return selected;
}

std::vector<std::string> Selection::warnings() const {
  std::vector<std::string> warnings;
  for (std::size_t i = 0; i < demands_.size(); ++i) {
    const Entry& entry = recipe_.entries[i];
    for (const Demand& demand : demands_[i]) {
      if (demand.met == Demand::trainable) continue;
      const std::string subject = "The pattern '" + demand.glob->pattern() + "' in '" + entry.name + "' ";
      if (demand.met == Demand::frozen) {
        warnings.push_back(subject + "matches only frozen parameters.");
      } else {
        warnings.push_back(subject + why_unmet(demand));
        if (recipe_.strict) throw Error(warnings.back() + " With strict=False, this is only a warning.");
      }
      if (entry.require == Entry::any) break;
    }
  }
  return warnings;
}

std::string Selection::why_unmet(const Demand& demand) const {
  const Glob& glob = *demand.glob;
  std::vector<std::string> names;
  std::set<std::string> classes;
  for (const ParameterInfo& info : parameters_) {
    if (demand.on_module) {
      classes.insert(info.module_classes.begin(), info.module_classes.end());
    } else if (!info.tied_to) {
      names.push_back(info.name);
    }
  }
  names.insert(names.end(), classes.begin(), classes.end());
  if (glob.fits_any(names)) return "matches no parameter that the entry's other selectors accept.";
  for (const ParameterInfo& info : parameters_) {
    if (demand.on_module || !info.tied_to || !glob.fits(info.name)) continue;
    return "matches only '" + info.name + "', which is tied to '" + parameters_[*info.tied_to].name +
           "'. Use that name.";
  }
  return (demand.on_module ? "matches no module that owns a parameter. " : "matches no parameter. ") +
         glob.advice(names);
}

}  // namespace schuss
