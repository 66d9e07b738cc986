#include "step/run_state.h"

#include <algorithm>

#include "options/fields.h"

namespace schuss {
namespace {

constexpr std::pair<const char*, i64 Clock::*> kClock[] = {{"updates", &Clock::updates},
                                                           {"attempts", &Clock::attempts},
                                                           {"update_tokens", &Clock::update_tokens},
                                                           {"attempt_tokens", &Clock::attempt_tokens}};
constexpr std::pair<const char*, History Progress::*> kHistories[] = {{"losses", &Progress::losses},
                                                                      {"norms", &Progress::norms}};

Range range_of_counter(std::string_view key) {
  if (key == "d_numerator") return {};
  if (key == "lr_max") return {.low = -1};  // where the package schedulefree starts it
  return key == "scheduled_lr" ? kScheduledRange : Range{.low = 0};
}

bool uses_clock(const Settings* group) {
  return group->record.max_grad_norm_ratio != kUnset ||
         std::ranges::any_of(group->schedules, [](const auto& nodes) { return !nodes.empty(); });
}

}  // namespace

DeviceQueue& RunState::home() {
  if (current_.empty()) {
    queues_[{}].set_run_values({});
    current_ = {&queues_[{}]};
  }
  return *current_[0];
}

bool RunState::is_on(const std::vector<DeviceQueue*>& queues, const GroupTable& groups) const {
  return queues == current_ && queues[0]->counted_groups() >= groups.size() &&
         (scale_started_ || !groups.shared().loss_scale.dynamic);
}

void RunState::move_to(const std::vector<DeviceQueue*>& queues, const GroupTable& groups) {
  if (is_on(queues, groups)) return;
  const LossScaleOptions& scale = groups.shared().loss_scale;
  RunValues values = home().run_values();
  values.counters.resize(std::max(values.counters.size(), groups.size()));
  if (scale.dynamic && !scale_started_) values.progress.loss_scale = LossScale::start(scale);
  for (DeviceQueue* queue : queues) queue->set_run_values(values);
  scale_started_ |= scale.dynamic;
  current_ = queues;
}

std::vector<DeviceQueue*> RunState::on_current_streams() {
  home();
  for (DeviceQueue* queue : current_) queue->use_current_stream();
  return current_;
}

TensorView RunState::loss_scale(const GroupTable& groups) {
  if (!groups.shared().loss_scale.dynamic) {
    constant_scale_ = static_cast<float>(groups.shared().loss_scale.initial);
    return {&constant_scale_};
  }
  move_to(on_current_streams(), groups);
  return {&home().progress()->loss_scale.scale, {}, DType::float32, home().device()};
}

Dict RunState::save(const GroupTable& groups) {
  move_to(on_current_streams(), groups);
  const RunValues run = home().run_values();
  const Progress& progress = run.progress;
  Dict out;
  if (groups.shared().metrics_every > 1 || std::ranges::any_of(groups.all(), uses_clock)) {
    for (const auto& [key, member] : kClock) out[key] = progress.clock.*member;
  }
  if (groups.shared().loss_scale.dynamic) {
    out["loss_scale"] = double{progress.loss_scale.scale};
    out["clean_steps"] = progress.loss_scale.clean_steps;
    out["tolerance"] = progress.loss_scale.tolerance;
  }
  for (const auto& [key, member] : kHistories) {
    if (groups.shared().skip_sigma == kUnset) break;
    List values;
    for (i64 i = 0; i < (progress.*member).count; ++i) values.emplace_back((progress.*member).at(i));
    out[key] = std::move(values);
  }
  if (progress.skips > 0) out["skipped_steps"] = progress.skips;
  List counters;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    Dict own;
    const double* value = run.counters[i].values;
    for (const char* name : groups[i].rule->counters) own[name] = tidy_number(*value++);
    counters.emplace_back(std::move(own));
  }
  out["groups"] = std::move(counters);
  return out;
}

void RunState::restore(const GroupTable& groups, const Dict& saved) {
  const Value whole = saved;
  Fields fields("progress", whole);
  fields.allow_only({"updates", "attempts", "update_tokens", "attempt_tokens", "loss_scale", "clean_steps",
                     "tolerance", "losses", "norms", "skipped_steps", "groups"});
  constexpr Range kCount = {.low = 0, .high = 0x1p62};
  constexpr Range kSignedCount = {.low = -0x1p62, .high = 0x1p62};
  RunValues run = {.counters = std::vector<Counters>(groups.size())};
  Progress& progress = run.progress;
  for (const auto& [key, member] : kClock) progress.clock.*member = fields.count(key, kCount).value_or(0);
  progress.skips = fields.count("skipped_steps", kCount)
                       .value_or(greater<i64>(0, progress.clock.attempts - progress.clock.updates));
  const std::optional<double> scale = fields.number("loss_scale", {.low = 0x1p-126, .high = 0x1p127});
  progress.loss_scale = {
      static_cast<float>(scale.value_or(1)), fields.count("clean_steps", kSignedCount).value_or(0),
      fields.count("tolerance", kSignedCount).value_or(groups.shared().loss_scale.hysteresis)};
  for (const auto& entry : kHistories) {
    fields.each(entry.first, [&](const std::string& name, const Value& value) {
      (progress.*entry.second).push(read_number(name, value), History::kMaxWindow);
      return value;
    });
  }
  std::size_t group = 0;
  fields.each("groups", [&](const std::string& name, const Value& value) {
    if (group == groups.size()) fields.refuse("has more groups than the optimizer. Pass the same groups.");
    Fields own(name, value);
    double* counter = run.counters[group].values;
    for (const std::string_view key : groups[group++].rule->counters)
      *counter++ = own.number(key, range_of_counter(key)).value_or(0);
    return value;
  });

  const std::vector<DeviceQueue*> queues = on_current_streams();
  progress.notices = home().run_values().progress.notices;
  for (DeviceQueue* queue : queues) queue->set_run_values(run);
  scale_started_ = scale.has_value();
  attempts = progress.clock.attempts;
}

}  // namespace schuss
