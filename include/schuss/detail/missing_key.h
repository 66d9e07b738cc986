/// An error that a front end may be able to mend. This is no public interface, and may change.
#pragma once

#include "schuss/value.h"

namespace schuss::detail {

struct MissingKey : Error {
  MissingKey(const std::string& message, const char* key) : Error(message), key(key) {}

  const char* key;  ///< What the caller can add, such as "total_steps".
};

}  // namespace schuss::detail
