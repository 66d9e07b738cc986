#include "schuss/optimizer.h"

#include "schuss/runtime.h"
#include "step/engine.h"

namespace schuss {

const char* version() { return SCHUSS_VERSION; }

Optimizer::Optimizer(Allocator& allocator) : engine_(std::make_unique<Engine>(allocator)) {}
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
  engine_->begin(groups, parameters, inputs);
}

bool Optimizer::needs_measuring() const { return engine_->needs_measuring(); }

void Optimizer::measure(std::span<const std::size_t> ids) {
  engine_->measure(ids);
  engine_->submit();
}

void Optimizer::reduce() {
  engine_->reduce();
  engine_->submit();
}

void Optimizer::decide() {
  engine_->decide();
  engine_->submit();
}

void Optimizer::update(std::span<const std::size_t> ids) {
  engine_->update(ids);
  engine_->submit();
}

void Optimizer::finish() {
  engine_->update({});
  engine_->submit();
}

void Optimizer::allocate(std::span<const Group> groups, std::span<const Parameter> parameters) {
  engine_->allocate(groups, parameters);
}

Metrics Optimizer::metrics() { return engine_->metrics(); }
std::optional<std::string> Optimizer::take_warning() { return engine_->take_warning(); }
TensorView Optimizer::loss_scale(std::span<const Group> groups) { return engine_->loss_scale(groups); }
Dict Optimizer::progress(std::span<const Group> groups) { return engine_->progress(groups); }

void Optimizer::restore(std::span<const Group> groups, const Dict& progress) {
  engine_->restore(groups, progress);
}

}  // namespace schuss
