#pragma once

#include "step/parameter_table.h"

namespace schuss {

/// Turns the devices' notices of skipped steps into words.
class SkipWarning {
 public:
  /// Describes the latest skip, once. It never waits.
  std::optional<std::string> take(DeviceQueues& queues, const ParameterTable& table);

 private:
  u32 reported_ = 0;  ///< The serial number of the last notice that was described.
};

}  // namespace schuss
