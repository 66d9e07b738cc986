#include "cpu/instruction_sets.h"

#include <cstdlib>

#include "options/checks.h"
#include "schuss/runtime.h"

namespace schuss {
namespace cpu {
namespace {

std::vector<InstructionSet> runnable_sets() {
#if defined(__x86_64__)
  std::vector<InstructionSet> sets = {{"baseline", sweep_baseline, "baseline", SCHUSS_FLAGS_baseline}};
  // Every CPU with these also has the F16C conversions.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", sweep_avx2, "avx2", SCHUSS_FLAGS_avx2});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", sweep_avx512, "avx512", SCHUSS_FLAGS_avx512});
  }
  return sets;
#elif defined(__aarch64__)
  return {{"neon", sweep_baseline, "baseline", SCHUSS_FLAGS_baseline}};
#else
  return {{"baseline", sweep_baseline, "baseline", SCHUSS_FLAGS_baseline}};
#endif
}

}  // namespace

InstructionSet chosen_set() {
  const std::vector<InstructionSet> sets = runnable_sets();
  const char* forced = std::getenv("SCHUSS_ISA");
  if (forced == nullptr || *forced == 0) return sets.back();
  std::string names;
  for (const InstructionSet& set : sets) {
    if (lowercase(forced) == set.name) return set;
    names.append(names.empty() ? "" : ", ").append(set.name);
  }
  throw Error("SCHUSS_ISA is '" + std::string(forced) +
              "', which this CPU cannot run. Unset it, or choose from: " + names + ".");
}

}  // namespace cpu

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::InstructionSet& set : cpu::runnable_sets()) names.emplace_back(set.name);
  return names;
}

std::string instruction_set() { return cpu::chosen_set().name; }

}  // namespace schuss
