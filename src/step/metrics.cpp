/// Turns what the last step left on its devices into named numbers.
#include <algorithm>
#include <cmath>
#include <map>

#include "step/engine.h"

namespace schuss {
namespace {

/// OLMo's four keys. Its minimum and maximum are of magnitudes, and its average is signed.
void add_summary(Metrics& out, const std::string& key, const Results& results, int first, std::size_t id,
                 double elements, double scale) {
  const auto sum = [&](int which) { return results.sum(first + which, id); };
  const double norm = std::sqrt(sum(column::kSquares)) / scale;
  // Comparisons pass over NaN, but the sum of squares does not.
  const bool spoilt = std::isnan(norm);
  out.emplace_back(key + ".min", spoilt ? norm : elements > 0 ? -sum(column::kLeast) / scale : HUGE_VAL);
  out.emplace_back(key + ".max", spoilt ? norm : greater(0.0, sum(column::kMost)) / scale);
  out.emplace_back(key + ".avg", elements > 0 ? sum(column::kSum) / elements / scale : std::nan(""));
  out.emplace_back(key + ".norm", norm);
}

/// FSDP's wrappers leave their mark in names, and OLMo's keys are without it.
std::string metric_name(std::string name, std::size_t id) {
  constexpr std::string_view kWrapper = "_fsdp_wrapped_module.";
  for (std::size_t at = 0; (at = name.find(kWrapper)) != std::string::npos;) name.erase(at, kWrapper.size());
  return name.empty() ? std::to_string(id) : name;
}

}  // namespace

void Optimizer::Engine::remember_step() {
  if (step_.kind != StepRecord::kNextPart) {
    ++attempts_;
    last_.tensors.clear();
    last_.has_rate.clear();
    last_.clips = false;
    for (const Settings* group : groups_) {
      last_.has_rate.push_back(!group->rule->sets_rate(group->record.options));
      last_.clips |= group->clips_by_norm();
    }
  }
  last_.queues = active_;
  last_.step = step_;
  last_.ids = member_of_id_.size();
  last_.scales_loss = shared_.scales_loss;
  if (!step_.metrics) return;
  for (const Member& member : members_) {
    DeviceQueue* queue = active_[member.queue];
    const TensorRecord& t = queue->records()[member.record];
    u32 planes = 0;
    for (const KernelKey& variant : sweeps_[member.kind]) planes |= variant.summarise;
    last_.tensors.push_back({std::size_t(t.id), queue, binding_.kinds[member.kind].rule, planes,
                             double(t.whole.elements()), t.norm_average != nullptr});
  }
}

Metrics Optimizer::Engine::metrics() {
  const bool unfinished = next_ == Next::kUpdate && !std::ranges::all_of(members_, &Member::updated);
  if (last_.queues.empty() || unfinished) return {};
  std::map<DeviceQueue*, Results> results;
  double clipped = 0;
  double clippable = 0;
  for (DeviceQueue* p : last_.queues) {
    p->backend().use(allocator_.stream(p->device()), 0);
    const Report& own = (results[p] = p->results()).report;
    clipped += own.clipped;
    clippable += own.clippable;
  }
  const Results& first = results[last_.queues[0]];
  const Report& report = first.report;

  Metrics out;
  for (std::size_t i = 0; i < last_.has_rate.size(); ++i) {
    if (!last_.has_rate[i]) continue;
    if (out.empty()) out.emplace_back("lr", first.groups[i].lr);
    if (last_.has_rate.size() > 1) out.emplace_back("lr/" + std::to_string(i), first.groups[i].lr);
  }
  out.emplace_back("skipped", report.skip != Skip::kNone ? 1 : 0);
  if (last_.step.measured) out.emplace_back("total_grad_norm", total_norm(report));
  if (last_.clips) out.emplace_back("clipping_rate", clippable > 0 ? clipped / clippable : 0);
  if (last_.scales_loss) out.emplace_back("loss_scale", report.loss_scale);
  if (last_.step.metrics) out.emplace_back("num_zeros_in_grad", report.zeros);

  std::map<const RuleInfo*, std::array<double, rules::kMaxSums>> rule_sums;
  for (const Reported& t : last_.tensors) {
    const Results& own = results[t.queue];
    if (own.sum(column::kPresent, t.id) == 0) continue;
    const std::string name = "/" + metric_name(names_[t.id], t.id);
    add_summary(out, "grad" + name, own, column::kGrad, t.id, t.elements, report.loss_scale);
    for (int p = 0; p < kPlanes; ++p) {
      if ((t.planes >> p & 1) == 0) continue;
      add_summary(out, (p == 0 ? "param" : t.rule->fields[p - 1].name) + name, own, column::of_plane(p), t.id,
                  t.elements, 1);
    }
    if (t.adaptive) out.emplace_back("grad_norm_exp_avg" + name, own.tensors[t.id].norm_average);
    if (t.rule->metric_name == nullptr || !own.tensors[t.id].active) continue;
    for (int i = 0; i < rules::kMaxSums; ++i) rule_sums[t.rule][i] += own.sum(column::kRuleSums + i, t.id);
  }
  for (const auto& [rule, sums] : rule_sums) out.emplace_back(rule->metric_name, rule->metric(sums.data()));
  return out;
}

std::optional<std::string> Optimizer::Engine::take_warning() {
  Notice latest = {warned_skips_};
  for (DeviceQueue& p : queues_) {
    const Notice notice = Notice::unpack(*p.backend().notice());
    if (notice.skips > latest.skips) latest = notice;
  }
  const u32 skips = latest.skips - std::exchange(warned_skips_, latest.skips);
  if (skips == 0) return take_matrix_warning();
  std::string text = "skipped " + (skips == 1 ? "a step" : std::to_string(skips) + " steps") + " (" +
                     std::to_string(latest.skips) + " so far): ";
  if (latest.reason == Skip::kLoss) return text + "the loss is not finite.";
  if (latest.reason == Skip::kSpike)
    return text + "the loss or the gradient norm is a spike by 'skip_sigma'.";
  if (latest.parameter >= names_.size()) return text + "a gradient on another rank is not finite.";
  return text + "the gradient of " + describe_parameter(names_[latest.parameter], latest.parameter) +
         " is not finite.";
}

}  // namespace schuss
