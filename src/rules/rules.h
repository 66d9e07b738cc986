/// Every rule.
#pragma once

#include "rules/adafactor.h"
#include "rules/adam.h"
#include "rules/lamb.h"
#include "rules/lion.h"
#include "rules/matrix.h"
#include "rules/schedule_free.h"
#include "rules/sgd.h"
#include "rules/sophia.h"

namespace schuss::rules {

using All = TypeList<Sgd, Adam, Lion, Lamb, SophiaG, ScheduleFree<true>, ScheduleFree<false>, Adafactor,
                     Matrix<false>, Matrix<true>>;

}  // namespace schuss::rules
