#include "step/group_table.h"

#include <algorithm>

#include "recipe/schedule.h"

namespace schuss {

void GroupTable::read(std::span<const Group> groups) {
  if (groups.size() != entries_.size()) settings_.clear();
  entries_.resize(groups.size());
  for (std::size_t i = 0; i < groups.size(); ++i) {
    auto& [options, settings, structure] = entries_[i];
    const Value* lr = groups[i].options.find("lr");
    const double* rate = lr != nullptr ? lr->get_if<double>() : nullptr;
    if (structure != 0 && rate != nullptr && *rate >= 0 && is_finite(*rate) &&
        !settings.rule->sets_rate(settings.record.options)) {
      options["lr"] = settings.record.lr.value = *rate;
    }
    if (structure != 0 && std::ranges::equal(options, groups[i].options)) continue;
    settings_.clear();
    try {
      parse(entries_[i], groups[i].options);
    } catch (const Error& error) {
      throw Error("group " + std::to_string(i) + ": " + error.what());
    }
  }
  if (!settings_.empty()) return;
  std::vector<const Settings*> all;
  for (const Entry& entry : entries_) all.push_back(&entry.settings);
  shared_ = shared_settings(all);
  settings_ = std::move(all);
  std::vector<const RuleInfo*> rules;
  for (const Settings* group : settings_) rules.push_back(group->rule);
  compiled_rules_ = rules_with_code(std::move(rules));
}

void GroupTable::parse(Entry& entry, const Options& options) {
  Settings settings(options);
  if (const char* option = settings.host_option)
    throw Error("'" + std::string(option) + "' belongs to the Python front end. Leave it out in C++.");
  if (!settings.rule->digest.empty() && std::ranges::count(user_rules_, settings.named) == 0)
    user_rules_.push_back(settings.named);
  if (settings.lr_is_peak && entry.settings.lr_is_peak) settings.record.max_lr = entry.settings.record.max_lr;
  const bool same =
      entry.structure != 0 && StorageLayout::inputs(settings) == StorageLayout::inputs(entry.settings);
  entry = {options, std::move(settings), same ? entry.structure : ++structures_};
}

/// A run must not change its formula unasked, as it would when a notebook's cell is edited and run again.
void GroupTable::refuse_replaced_rules() const {
  for (const NamedRule* used : user_rules_) {
    const auto has_its_name = [&](const Settings* group) { return group->named->name == used->name; };
    if (!used->is_replaced || std::ranges::none_of(settings_, has_its_name)) continue;
    const RuleInfo& now = *find_rule(std::string(used->name)).rule;
    if (now.digest == used->rule->digest) continue;
    throw Error(
        "the rule '" + std::string(used->name) + "' has been defined anew at " + now.origin +
        " since this optimizer was made. Make a new optimizer, which can load this one's state dict.");
  }
}

void GroupTable::choose_groups(std::string_view operation, StepOutline& step) const {
  const auto is_asked = [&](const rules::Access& access) { return access.operation == operation; };
  const auto has_it = [&](const NamedRule* named) {
    return std::ranges::any_of(named->rule->passes, is_asked);
  };
  if (std::ranges::none_of(named_rules(), has_it))
    throw Error("no rule has the operation '" + std::string(operation) + "'. Check its spelling.");
  step.takes_part.resize(size());
  for (std::size_t i = 0; i < size(); ++i) {
    const RuleInfo& rule = *settings_[i]->rule;
    const auto pass = std::ranges::find_if(rule.passes, is_asked);
    if (pass == rule.passes.end()) continue;
    const int number = static_cast<int>(pass - rule.passes.begin());
    const char* excuse = rule.excuse(settings_[i]->record.options, number);
    if (step.record.kind == StepRecord::kOperation) {
      step.record.needs_grad = pass->grad;
      step.pass = number;
    } else if (excuse != nullptr) {
      throw Error("group " + std::to_string(i) + " cannot take a step: " + excuse);
    }
    step.takes_part[i] = excuse == nullptr;
  }
}

StepOutline GroupTable::outline(const StepInputs& inputs, i64 attempts) const {
  constexpr StepRecord::Kind kByPart[] = {StepRecord::kWhole, StepRecord::kFirstPart, StepRecord::kNextPart};
  const bool is_step = inputs.operation == "step";
  StepOutline outline = {{.kind = is_step ? kByPart[inputs.part] : StepRecord::kOperation}};
  refuse_replaced_rules();
  choose_groups(inputs.operation, outline);

  bool by_norm = false;
  bool by_global_norm = false;
  bool by_value = false;
  for (const Settings* group : settings_) {
    by_norm |= group->clips_by_norm();
    by_global_norm |= group->record.max_grad_norm != kUnset && group->record.max_grad_norm_ratio == kUnset;
    by_value |= group->record.max_grad_value != kUnset;
    for (const std::vector<ScheduleNode>& nodes : group->schedules) {
      if (!is_step || inputs.tokens || nodes.empty() || !counts_tokens(nodes.data())) continue;
      throw Error(std::string("a schedule counts tokens, but the step was not told how many. ") +
                  (inputs.part == StepInputs::whole
                       ? "Pass 'tokens' to each step."
                       : "With 'in_backward', give the schedule 'tokens_per_step'."));
    }
  }
  const auto global = std::ranges::find_if(settings_, [](const Settings* s) { return s->rule->global_sums; });
  if (is_step && global != settings_.end()) {
    if (inputs.part != StepInputs::whole) {
      throw Error("the rule '" + std::string((*global)->named->name) +
                  "' needs every gradient before the first update, so it cannot go with 'in_backward'. Leave "
                  "that out.");
    }
    outline.record.global_group = i32(global - settings_.begin());
  }
  const bool spikes = shared_.skip_sigma != kUnset;
  if (inputs.part != StepInputs::whole && (by_global_norm || spikes || shared_.loss_scale.dynamic)) {
    throw Error(
        std::string(by_global_norm ? "'max_grad_norm'"
                    : spikes       ? "'skip_sigma'"
                                   : "a dynamic 'loss_scale'") +
        " needs every gradient before the first update, so it cannot go with 'in_backward'. Leave one "
        "out; 'max_grad_norm_ratio', 'max_grad_value' and a constant 'loss_scale' do work there.");
  }
  if (inputs.part != StepInputs::whole && (inputs.grad_scale || inputs.found_inf))
    throw Error("a step in parts cannot take 'grad_scale' or 'found_inf'. Use a constant 'loss_scale'.");
  if (inputs.loss && !spikes)
    throw Error("the step was given a 'loss', but only 'skip_sigma' uses one. Set that.");
  if (inputs.tokens.value_or(0) < 0)
    throw Error("'tokens' is negative. Pass the number of tokens in the batch.");

  StepRecord& step = outline.record;
  step.skip_nonfinite =
      step.needs_grad &&
      (shared_.skip_stated ? shared_.skip_nonfinite : by_norm || by_value || spikes || shared_.scales_loss);
  const i64 attempt = attempts + (step.kind == StepRecord::kNextPart ? 0 : 1);
  step.metrics = is_step && shared_.metrics_every > 0 && attempt % shared_.metrics_every == 0;
  // A part with a sharded matrix is measured, and the norm that is reported must be that of all parts.
  const bool like_matrices =
      inputs.part != StepInputs::whole && !inputs.axes.empty() &&
      std::ranges::any_of(settings_, [](const Settings* s) { return s->matrix != nullptr; });
  step.measured = step.needs_grad && (by_norm || step.skip_nonfinite || step.metrics || like_matrices) &&
                  std::ranges::find(outline.takes_part, true) != outline.takes_part.end();
  step.skip_sigma = shared_.skip_sigma;
  step.skip_window = shared_.skip_window;
  step.loss_scale = shared_.loss_scale;
  step.tokens = inputs.tokens.value_or(0);
  step.has_loss = inputs.loss.has_value();
  return outline;
}

}  // namespace schuss
