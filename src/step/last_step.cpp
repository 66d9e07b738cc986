#include "step/last_step.h"

#include <algorithm>
#include <cmath>
#include <map>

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

void add_update(Metrics& out, const std::string& key, const Results& results, std::size_t id) {
  const double norm = results.tensors[id].active ? std::sqrt(results.sum(column::kUpdateSquares, id)) : 0;
  const double weight = std::sqrt(results.sum(column::of_plane(0) + column::kSquares, id));
  out.emplace_back(key + ".norm", norm);
  out.emplace_back(key + ".ratio", norm == 0 ? 0 : norm / weight);
}

/// FSDP's wrappers leave their mark in names, and OLMo's keys are without it.
std::string metric_name(std::string name, std::size_t id) {
  constexpr std::string_view kWrapper = "_fsdp_wrapped_module.";
  for (std::size_t at = 0; (at = name.find(kWrapper)) != std::string::npos;) name.erase(at, kWrapper.size());
  return name.empty() ? std::to_string(id) : name;
}

std::optional<std::string> take_failed_decomposition(DeviceQueues& queues, const ParameterTable& table) {
  for (DeviceQueue& queue : queues.all) {
    volatile u64& failed = queue.backend().notices()->failed_decomposition;
    if (failed == 0) continue;
    const std::size_t id = failed - 1;
    failed = 0;
    return "could not decompose a matrix of " + table[id].describe() +
           ", and keeps the last good result. If a gradient was not finite, set 'skip_nonfinite'.";
  }
  return std::nullopt;
}

}  // namespace

void LastStep::record(const StepRecord& step, const std::vector<DeviceQueue*>& queues,
                      const GroupTable& groups, const BoundParameters& parameters, std::size_t ids) {
  if (step.kind != StepRecord::kNextPart) {
    tensors_.clear();
    has_lr_.clear();
    for (const Settings* group : groups.all())
      has_lr_.push_back(!group->rule->sets_rate(group->record.options));
    clips_ = std::ranges::any_of(groups.all(), &Settings::clips_by_norm);
  }
  queues_ = queues;
  step_ = step;
  ids_ = ids;
  if (step.global_group >= 0) global_counter_ = groups[step.global_group].rule->counters[0];
  scales_loss_ = groups.shared().scales_loss;
  if (!step.metrics) return;
  for (const BoundParameter* p : parameters) {
    const TensorRecord& t = p->record;
    tensors_.push_back(
        {std::size_t(t.id), p->kernels, double(t.whole.elements()), t.norm_average != nullptr});
  }
}

void LastStep::check_part(StepInputs::Part part, const std::vector<DeviceQueue*>& queues, std::size_t groups,
                          std::size_t ids) const {
  const bool is_next = part == StepInputs::next;
  if (is_next && (step_.kind == StepRecord::kWhole || ids != ids_ || groups != has_lr_.size())) {
    throw Error(
        "the parts of a step must start with a first one, and all have the same groups and "
        "'parameter_count'. Change those between steps only.");
  }
  if (queues.size() > 1 || (is_next && queues != queues_))
    throw Error("with 'in_backward' all parameters must be on one device. Use one optimizer per device.");
}

Metrics LastStep::metrics(const ParameterTable& table) const {
  if (queues_.empty()) return {};
  std::map<DeviceQueue*, Results> results;
  double clipped = 0;
  double clippable = 0;
  for (DeviceQueue* queue : queues_) {
    queue->use_current_stream();
    const Report& own = (results[queue] = queue->results()).report;
    clipped += own.clipped;
    clippable += own.clippable;
  }
  const Results& first = results[queues_[0]];
  const Report& report = first.report;

  Metrics out;
  for (std::size_t i = 0; i < has_lr_.size(); ++i) {
    if (!has_lr_[i]) continue;
    if (out.empty()) out.emplace_back("lr", first.groups[i].lr);
    if (has_lr_.size() > 1) out.emplace_back("lr/" + std::to_string(i), first.groups[i].lr);
  }
  out.emplace_back("skipped", report.skip != Skip::kNone ? 1 : 0);
  out.emplace_back("skipped_steps", double(report.skips));
  if (step_.measured) out.emplace_back("total_grad_norm", total_norm(report));
  if (clips_) out.emplace_back("clipping_rate", clippable > 0 ? clipped / clippable : 0);
  if (scales_loss_) out.emplace_back("loss_scale", report.loss_scale);
  if (step_.global_group >= 0)
    out.emplace_back(global_counter_, queues_[0]->run_values().counters[step_.global_group].values[0]);
  if (step_.metrics) out.emplace_back("num_zeros_in_grad", report.zeros);

  std::map<const RuleInfo*, std::array<double, rules::kMaxSums>> rule_sums;
  for (const Tensor& t : tensors_) {
    const Results& own = results[t.kernels->queue];
    const RuleInfo* rule = t.kernels->kind.rule;
    if (own.sum(column::kPresent, t.id) == 0) continue;
    const std::string name = "/" + metric_name(table[t.id].name, t.id);
    add_summary(out, "grad" + name, own, column::kGrad, t.id, t.elements, report.loss_scale);
    u32 planes = 0;
    for (const KernelKey& key : t.kernels->sweeps) planes |= key.measure ? 0 : key.summarise;
    for (int p = 0; p < kPlanes; ++p) {
      if ((planes >> p & 1) == 0) continue;
      add_summary(out, (p == 0 ? "param" : rule->fields[p - 1].name) + name, own, column::of_plane(p), t.id,
                  t.elements, 1);
    }
    add_update(out, "update" + name, own, t.id);
    if (t.adaptive) out.emplace_back("grad_norm_exp_avg" + name, own.tensors[t.id].norm_average);
    if (rule->metric_name == nullptr || !own.tensors[t.id].active) continue;
    for (int i = 0; i < rules::kMaxSums; ++i) rule_sums[rule][i] += own.sum(column::kRuleSums + i, t.id);
  }
  for (const auto& [rule, sums] : rule_sums) out.emplace_back(rule->metric_name, rule->metric(sums.data()));
  return out;
}

std::optional<StepReport> LastStep::report() const {
  if (queues_.empty()) return std::nullopt;
  DeviceQueue& queue = *queues_[0];
  queue.use_current_stream();
  Report* report = queue.report_on_device();
  StepReport out = {.skipped = {&report->skip, {}, DType::uint8, queue.device()},
                    .has_tensor_metrics = step_.metrics};
  if (step_.measured) out.grad_squares = {&report->squares, {}, DType::float64, queue.device()};
  return out;
}

std::optional<std::string> LastStep::take_warning(DeviceQueues& queues, const ParameterTable& table) {
  std::optional<std::string> skip = skip_warning_.take(queues, table);
  return skip ? skip : take_failed_decomposition(queues, table);
}

}  // namespace schuss
