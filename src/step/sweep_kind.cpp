#include "step/sweep_kind.h"

#include <algorithm>

namespace schuss {

SweepKind SweepKind::of(const StorageLayout& layout, DType grad) {
  static_assert(int(DType::bfloat16) == formats::kBf16 && int(DType::float16) == formats::kFp16);
  SweepKind kind = {layout.settings.rule, layout.unused,   layout.stored,        layout.scratch,
                    layout.modifiers,     layout.factored, formats::Format(grad)};
  std::ranges::copy(layout.formats, kind.planes);
  return kind;
}

std::vector<KernelKey> SweepKind::sweeps(std::string_view operation, bool metrics) const {
  std::vector<KernelKey> all = {{.measure = true, .summarise = metrics ? 1U : 0U, .grad = grad}};
  for (std::size_t pass = 0; pass < rule->passes.size(); ++pass) {
    const rules::Access& access = rule->passes[pass];
    if (access.operation != operation) continue;
    KernelKey key = {.rule = rule->id,
                     .pass = int(pass),
                     .reads = access.reads & ~unused,
                     .writes = access.writes & stored,
                     .sums = access.sums,
                     .factored = factored && (access.line_sums || access.line_factors),
                     .grad = access.grad ? grad : formats::kFp32};
    key.reads |= key.writes;
    for (int p = 0; p < kPlanes; ++p) key.planes[p] = (key.reads >> p & 1) != 0 ? planes[p] : formats::kFp32;
    all.push_back(key);
  }
  if (!metrics) all.back().sums = 0;
  // Metrics describe values before the update, so a plane is summarised by the pass that first writes it.
  u32 left = metrics ? stored & ~scratch : 0;
  for (KernelKey& key : std::span(all).subspan(1)) {
    key.summarise = (&key == &all.back() ? key.reads : key.writes) & left;
    left &= ~key.summarise;
  }
  if (operation != "step") return all;
  KernelKey& last = all.back();
  last.modifiers = modifiers | (metrics ? modifiers::kUpdateNorm : 0);
  if ((modifiers & modifiers::kCaution) != 0) last.grad = grad;
  if ((modifiers & modifiers::kNeedSums) == 0) return all;
  KernelKey dry = last;
  dry.modifiers = modifiers::kDryRun | (modifiers & modifiers::kNeedSums);
  dry.writes = dry.summarise = 0;
  dry.sums = modifiers::sum_count(modifiers);
  all.push_back(dry);
  return all;
}

}  // namespace schuss
