#pragma once

#include "rules/radam.h"
#include "rules/schedule_free.h"

namespace schuss::rules {

/// Schedule-Free AdamW with RAdam's rectification in place of a warm-up, as the package schedulefree has it.
///
///   rho > 4:    rate = lr factor
///   until then: d = g + weight_decay y, and the rate is 0 with silent_sgd_phase, else lr
struct RAdamScheduleFree : ScheduleFree<true> {
  using Base = ScheduleFree<true>;
  static constexpr const char* kName = "radamschedulefree";

  struct Options : Base::Options {
    // Compilers differ in whether they would put it into the padding of the base.
    alignas(8) bool silent_sgd_phase = true;

    void describe(auto& option) {
      option.pair("betas", betas, Bound::kBelowOne);
      option.number("eps", eps, Bound::kNonNegative);
      describe_average(option);
      option.flag("silent_sgd_phase", silent_sgd_phase);
    }
  };

  SCHUSS_INLINE static void advance(const Options& o, double lr, double* counters) {
    const Rectification rectification = Rectification::at(o.betas[1], i64(counters[kCount]) + 1);
    const double early = o.silent_sgd_phase ? 0 : 1;
    Base::advance(o, lr * (rectification.rho > 4 ? rectification.factor() : early), counters);
  }

  SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {
    Coefficients c = Base::prepare(o, step);
    if (Rectification::at(o.betas[1], greater<i64>(1, i64(step.counters[kCount]))).rho > 4) return c;
    // These make the denominator 1.
    c.debias2 = 0;
    c.eps = 1;
    return c;
  }
};

}  // namespace schuss::rules
