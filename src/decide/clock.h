#pragma once

#include "lane/base.h"

namespace schuss {

/// How far a run has come, before the step that is being decided. Schedules are functions of it.
struct Clock {
  i64 updates;         ///< Steps that were applied.
  i64 attempts;        ///< Steps, applied or skipped.
  i64 update_tokens;   ///< Tokens in the steps that were applied, as the caller counted them.
  i64 attempt_tokens;  ///< Tokens in all steps.
  i64 batch_tokens;    ///< Tokens in the step that is being decided.
};

}  // namespace schuss
