#include <algorithm>

#include "schuss/runtime.h"
#include "step/backend.h"
#include "step/bind.h"

namespace schuss {

std::vector<std::string> precompile(int architecture, const Options& options, DType weight, DType grad) {
  const Settings settings(options);
  const Settings* const groups[] = {&settings};
  const bool metrics = shared_settings(groups).metrics_every > 0;
  if (grad > DType::float16)
    throw Error("gradients must be float32, bfloat16 or float16. Choose one of those.");

  std::vector<Variant> variants;
  const auto add = [&](const Variant& variant) {
    if (std::ranges::find(variants, variant) == variants.end()) variants.push_back(variant);
  };
  // Small and large vectors and matrices between them get every format that the options can lead to.
  for (const Shape& shape : {Shape{8}, Shape{1 << 20}, Shape{8, 8}, Shape{1024, 1024}}) {
    state_specs(options, weight, shape);  // For its message, if the type does not suit the options.
    const Kind kind = Kind::of(Layout(settings, weight, shape, nullptr), grad);
    add(kind.measure(false));
    for (const rules::Access& access : settings.rule->passes)
      std::ranges::for_each(kind.sweeps(access.operation, false), add);
    if (!metrics) continue;
    add(kind.measure(true));
    std::ranges::for_each(kind.sweeps("step", true), add);
  }
  return cache_cuda_kernels(variants, architecture);
}

}  // namespace schuss
