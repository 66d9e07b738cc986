#pragma once

#include "step/device_queue.h"
#include "step/group_table.h"

namespace schuss {

/// The clock, loss scale, spike history and counters of a run: all that Optimizer::progress saves. They live
/// on the devices of the last step, where `decide` moves them on.
class RunState {
 public:
  explicit RunState(DeviceQueues& queues) : queues_(queues) {}

  /// A queue that has the current values.
  DeviceQueue& home();
  /// Whether exactly these queues have them, with all that these groups need.
  [[nodiscard]] bool is_on(const std::vector<DeviceQueue*>& queues, const GroupTable& groups) const;
  void move_to(const std::vector<DeviceQueue*>& queues, const GroupTable& groups);

  TensorView loss_scale(const GroupTable& groups);
  Dict save(const GroupTable& groups);
  void restore(const GroupTable& groups, const Dict& saved);

  i64 attempts = 0;  ///< The host's copy of Clock::attempts.

 private:
  /// The queues that have the values, set to work on the streams that the host uses now.
  std::vector<DeviceQueue*> on_current_streams();

  DeviceQueues& queues_;
  std::vector<DeviceQueue*> current_;
  bool scale_started_ = false;
  float constant_scale_ = 1;
};

}  // namespace schuss
