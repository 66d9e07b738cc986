/// Every rule.
#pragma once

#include "rules/adadelta.h"
#include "rules/adafactor.h"
#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/adamax.h"
#include "rules/ademamix.h"
#include "rules/asgd.h"
#include "rules/lamb.h"
#include "rules/lion.h"
#include "rules/matrix.h"
#include "rules/nadam.h"
#include "rules/prodigy.h"
#include "rules/radam.h"
#include "rules/radam_schedule_free.h"
#include "rules/rmsprop.h"
#include "rules/rprop.h"
#include "rules/schedule_free.h"
#include "rules/sgd.h"
#include "rules/sophia.h"
#include "rules/stable_adamw.h"

namespace schuss::rules {

/// New rules go to the end, since a rule's position is its number.
using All = TypeList<Sgd, Adam, Lion, Lamb, SophiaG, ScheduleFree<true>, ScheduleFree<false>, Adafactor,
                     Matrix<false>, Matrix<true>, Adagrad, RmsProp, NAdam, RAdam, Adamax, Adadelta, Asgd,
                     Rprop, AdEmaMix, StableAdamW, RAdamScheduleFree, Prodigy>;

/// The rule with this number. The source that NVRTC gets adds users' rules.
template <int kId>
struct Numbered {
  using Type = TypeAt<kId, All>;
};

/// Those to which a trainer's `adam_beta1`, `adam_beta2` and `adam_epsilon` apply.
using Adams =
    TypeList<Adam, ScheduleFree<true>, NAdam, RAdam, Adamax, AdEmaMix, StableAdamW, RAdamScheduleFree>;

}  // namespace schuss::rules
