#pragma once

#include "step/parameter_table.h"
#include "step/skip_warning.h"

namespace schuss {

/// Turns what the last step left on its devices into metrics and warnings.
class LastStep {
 public:
  /// Notes a step, or a part of one, that has been decided.
  void record(const StepRecord& step, const std::vector<DeviceQueue*>& queues, const GroupTable& groups,
              const BoundParameters& parameters, std::size_t ids);
  /// For when a new step has taken over the memory in which the results lie.
  void forget() { queues_.clear(); }
  /// Throws Error unless a step in parts can start or go on like this.
  void check_part(StepInputs::Part part, const std::vector<DeviceQueue*>& queues, std::size_t groups,
                  std::size_t ids) const;

  [[nodiscard]] Metrics metrics(const ParameterTable& table) const;
  [[nodiscard]] std::optional<StepReport> report() const;
  std::optional<std::string> take_warning(DeviceQueues& queues, const ParameterTable& table);

 private:
  /// A tensor with metrics of its own.
  struct Tensor {
    std::size_t id;
    const Kernels* kernels;
    double elements;
    bool adaptive;
  };

  StepRecord step_;
  const char* global_counter_ = nullptr;  ///< The name of the first that groups share, which is a metric.
  std::vector<DeviceQueue*> queues_;
  std::size_t ids_ = 0;
  bool clips_ = false, scales_loss_ = false;
  std::vector<bool> has_lr_;  ///< By group.
  std::vector<Tensor> tensors_;
  SkipWarning skip_warning_;
};

}  // namespace schuss
