#pragma once

#include "cpu/rule_module.h"

namespace schuss::cpu {

/// Runs one chunk of a sweep. `module` is null for a built-in rule.
using Kernel = void (*)(const KernelKey& key, const RuleModule* module, const Launch& launch, i64 chunk);

// kernels.cpp is built once for each of these, and exports nothing else.
void sweep_baseline(const KernelKey& key, const RuleModule* module, const Launch& launch, i64 chunk);
void sweep_avx2(const KernelKey& key, const RuleModule* module, const Launch& launch, i64 chunk);
void sweep_avx512(const KernelKey& key, const RuleModule* module, const Launch& launch, i64 chunk);

/// The widest strip of a sweep that sums columns. Their partial sums stay in L1.
constexpr int kMaxStrip = 4096;

}  // namespace schuss::cpu
