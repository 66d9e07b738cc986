#include "schuss/optimizer.h"

#include "schuss/runtime.h"
#include "step/active_step.h"

namespace schuss {

const char* version() { return SCHUSS_VERSION; }

struct Optimizer::Impl : Persistent {
  using Persistent::Persistent;

  /// Ends the step in progress.
  const GroupTable& read(std::span<const Group> given) {
    step.reset();
    groups.read(given);
    return groups;
  }

  template <class... Arguments>
  void run_stage(void (ActiveStep::*stage)(Arguments...), std::type_identity_t<Arguments>... arguments) {
    if (!step) throw Error("no step is in progress. Call begin() first.");
    (*step.*stage)(arguments...);
    step->submit();
  }

  std::optional<ActiveStep> step;
};

Optimizer::Optimizer(Allocator& allocator) : impl_(std::make_unique<Impl>(allocator)) {}
Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::step(std::span<const Group> groups, std::span<const Parameter> parameters,
                     const StepInputs& inputs) {
  begin(groups, parameters, inputs);
  finish();
}

void Optimizer::begin(std::span<const Group> groups, std::span<const Parameter> parameters,
                      const StepInputs& inputs) {
  impl_->read(groups);
  impl_->step.emplace(*impl_, groups, parameters, inputs);
}

bool Optimizer::needs_measuring() const { return impl_->step && impl_->step->needs_measuring(); }
void Optimizer::measure(std::span<const std::size_t> ids) { impl_->run_stage(&ActiveStep::measure, ids); }
void Optimizer::reduce() { impl_->run_stage(&ActiveStep::reduce); }
void Optimizer::decide() { impl_->run_stage(&ActiveStep::decide); }
void Optimizer::update(std::span<const std::size_t> ids) { impl_->run_stage(&ActiveStep::update, ids); }
void Optimizer::finish() { impl_->run_stage(&ActiveStep::update, std::nullopt); }

void Optimizer::allocate(std::span<const Group> groups, std::span<const Parameter> parameters) {
  const StepOutline everything = {.takes_part = std::vector<bool>(groups.size(), true)};
  ParameterTable& table = impl_->parameters;
  constexpr std::size_t kAllAxes = 32;  // Only a step needs the collectives that `sharded_over` names.
  table.attach_state(table.select(impl_->read(groups), everything, parameters, kAllAxes), true);
}

Metrics Optimizer::metrics() {
  return impl_->step && impl_->step->is_half_done() ? Metrics() : impl_->last.metrics(impl_->parameters);
}

std::optional<StepReport> Optimizer::report() {
  return impl_->step && impl_->step->is_half_done() ? std::nullopt : impl_->last.report();
}

std::optional<std::string> Optimizer::take_warning() {
  return impl_->last.take_warning(impl_->queues, impl_->parameters);
}

TensorView Optimizer::loss_scale(std::span<const Group> groups) {
  return impl_->run.loss_scale(impl_->read(groups));
}

Dict Optimizer::progress(std::span<const Group> groups) { return impl_->run.save(impl_->read(groups)); }

void Optimizer::restore(std::span<const Group> groups, const Dict& progress) {
  impl_->run.restore(impl_->read(groups), progress);
}

}  // namespace schuss
