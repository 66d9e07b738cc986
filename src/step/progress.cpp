/// Keeps what outlives a step current on the devices, and turns it into plain data and back.
#include <algorithm>

#include "options/fields.h"
#include "step/engine.h"

namespace schuss {
namespace {

constexpr std::pair<const char*, i64 Clock::*> kClock[] = {{"updates", &Clock::updates},
                                                           {"attempts", &Clock::attempts},
                                                           {"update_tokens", &Clock::update_tokens},
                                                           {"attempt_tokens", &Clock::attempt_tokens}};
constexpr std::pair<const char*, History Progress::*> kHistories[] = {{"losses", &Progress::losses},
                                                                      {"norms", &Progress::norms}};

bool uses_clock(const Settings* group) {
  return group->record.max_grad_norm_ratio != kUnset ||
         std::ranges::any_of(group->schedules, [](const auto& nodes) { return !nodes.empty(); });
}

}  // namespace

DeviceQueue& Optimizer::Engine::leader() {
  if (current_.empty()) {
    queue({}).set_ledger({});
    current_ = {&queue({})};
  }
  return *current_[0];
}

void Optimizer::Engine::share_ledger(const std::vector<DeviceQueue*>& queues) {
  const bool starts_scale = shared_.loss_scale.dynamic && !scale_started_;
  if (queues == current_ && leader().ledger_groups() >= groups_.size() && !starts_scale) return;
  Ledger ledger = leader().ledger();
  ledger.counters.resize(std::max(ledger.counters.size(), groups_.size()));
  if (starts_scale) ledger.progress.loss_scale = LossScale::start(shared_.loss_scale);
  for (DeviceQueue* p : queues) p->set_ledger(ledger);
  scale_started_ |= starts_scale;
  current_ = queues;
}

std::vector<DeviceQueue*> Optimizer::Engine::on_current_streams() {
  leader();
  for (DeviceQueue* p : current_) p->backend().use(allocator_.stream(p->device()), 0);
  return current_;
}

TensorView Optimizer::Engine::loss_scale(std::span<const Group> groups) {
  read_groups(groups);
  if (!shared_.loss_scale.dynamic) {
    constant_scale_ = static_cast<float>(shared_.loss_scale.initial);
    return {&constant_scale_};
  }
  share_ledger(on_current_streams());
  return {leader().loss_scale(), {}, DType::float32, leader().device()};
}

Dict Optimizer::Engine::progress(std::span<const Group> groups) {
  read_groups(groups);
  share_ledger(on_current_streams());
  const Ledger ledger = leader().ledger();
  const Progress& progress = ledger.progress;
  Dict out;
  if (shared_.metrics_every > 1 || std::ranges::any_of(groups_, uses_clock)) {
    for (const auto& [key, member] : kClock) out[key] = progress.clock.*member;
  }
  if (shared_.loss_scale.dynamic) {
    out["loss_scale"] = double{progress.loss_scale.scale};
    out["clean_steps"] = progress.loss_scale.clean_steps;
    out["tolerance"] = progress.loss_scale.tolerance;
  }
  for (const auto& [key, member] : kHistories) {
    if (shared_.skip_sigma == kUnset) break;
    List values;
    for (i64 i = 0; i < (progress.*member).count; ++i) values.emplace_back((progress.*member).at(i));
    out[key] = std::move(values);
  }
  List counters;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    Dict own;
    const double* value = ledger.counters[i].values;
    for (const char* name : groups_[i]->rule->counters) own[name] = tidy_number(*value++);
    counters.emplace_back(std::move(own));
  }
  out["groups"] = std::move(counters);
  return out;
}

void Optimizer::Engine::restore(std::span<const Group> groups, const Dict& saved) {
  read_groups(groups);
  const Value whole = saved;
  Fields fields("progress", whole);
  fields.allow_only({"updates", "attempts", "update_tokens", "attempt_tokens", "loss_scale", "clean_steps",
                     "tolerance", "losses", "norms", "groups"});
  constexpr Range kCount = {.low = 0, .high = 0x1p62};
  constexpr Range kSignedCount = {.low = -0x1p62, .high = 0x1p62};
  Ledger ledger = {.counters = std::vector<Counters>(groups.size())};
  Progress& progress = ledger.progress;
  for (const auto& [key, member] : kClock) progress.clock.*member = fields.count(key, kCount).value_or(0);
  const std::optional<double> scale = fields.number("loss_scale", {.low = 0x1p-126, .high = 0x1p127});
  progress.loss_scale = {static_cast<float>(scale.value_or(1)),
                         fields.count("clean_steps", kSignedCount).value_or(0),
                         fields.count("tolerance", kSignedCount).value_or(shared_.loss_scale.hysteresis)};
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
    double* counter = ledger.counters[group].values;
    for (const std::string_view key : groups_[group++]->rule->counters)
      *counter++ = own.number(key, key == "scheduled_lr" ? kScheduledRange : Range{.low = 0}).value_or(0);
    return value;
  });

  const std::vector<DeviceQueue*> queues = on_current_streams();
  progress.skips = leader().ledger().progress.skips;  // It only tells new warnings from old ones.
  for (DeviceQueue* p : queues) p->set_ledger(ledger);
  scale_started_ = scale.has_value();
  attempts_ = progress.clock.attempts;
}

}  // namespace schuss
