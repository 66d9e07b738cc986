#include <algorithm>

#include "schuss/detail/user_rule.h"
#include "schuss/runtime.h"
#include "step/backend.h"
#include "step/sweep_kind.h"

namespace schuss {

namespace {

void add_variants(const Options& options, DType weight, DType grad, bool metrics,
                  std::vector<KernelKey>& variants) {
  const Settings settings(options);
  const auto add = [&](const KernelKey& variant) {
    if (std::ranges::find(variants, variant) == variants.end()) variants.push_back(variant);
  };
  // Which matrices a parameter consists of makes no difference to its sweeps.
  Settings sweeps = settings;
  sweeps.matrix = nullptr;
  // Small and large vectors and matrices between them get every format that the options can lead to.
  for (const Shape& shape : {Shape{8}, Shape{1 << 20}, Shape{8, 8}, Shape{1024, 1024}}) {
    const SweepKind kind =
        about_parameter([&] { return SweepKind::of(StorageLayout(sweeps, weight, shape, nullptr), grad); });
    for (const rules::Access& access : settings.rule->passes)
      std::ranges::for_each(kind.sweeps(access.operation, false), add);
    if (metrics) std::ranges::for_each(kind.sweeps("step", true), add);
  }
  if (settings.matrix && !settings.matrix->inner.empty()) {
    add_variants(settings.matrix->inner, DType::float32, DType::float32, false, variants);
  }
}

}  // namespace

std::vector<std::string> precompile(int architecture, const Options& options, DType weight, DType grad) {
  Dict values;
  const Settings settings(options, &values);
  if (grad > DType::float16)
    throw Error("gradients must be float32, bfloat16 or float16. Choose one of those.");
  std::vector<KernelKey> variants;
  add_variants(options, weight, grad, values.at("metrics_every") != Value(0), variants);
  return cache_cuda_kernels(variants, rules_with_code({settings.rule}), architecture);
}

std::vector<std::string> detail::precompile_stages(int architecture, const std::vector<std::string>& rules) {
  std::vector<const RuleInfo*> all;
  all.reserve(rules.size());
  for (const std::string& name : rules) all.push_back(find_rule(name).rule);
  return cache_cuda_kernels({}, rules_with_code(all), architecture);
}

}  // namespace schuss
