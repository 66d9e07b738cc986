#include "step/backend.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <cstring>

#include "cpu/kernels.h"
#include "options/checks.h"
#include "schuss/runtime.h"

namespace schuss {
namespace {

struct InstructionSet {
  const char* name;
  cpu::Kernel kernel;
};

std::vector<InstructionSet> runnable_sets() {
#if defined(__x86_64__)
  std::vector<InstructionSet> sets = {{"baseline", cpu::sweep_baseline}};
  // Every CPU with these also has the F16C conversions.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", cpu::sweep_avx2});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", cpu::sweep_avx512});
  }
  return sets;
#elif defined(__aarch64__)
  return {{"neon", cpu::sweep_baseline}};
#else
  return {{"baseline", cpu::sweep_baseline}};
#endif
}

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

/// GNU OpenMP hangs in the child of a process that has used it, so a child works on one thread.
std::atomic<bool> forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct TeamOfOne {
  static constexpr int rank = 0, size = 1;
  static void sync() {}
  static double sum(double x) { return x; }
  static double max(double x) { return x; }
};

class CpuBackend final : public Backend {
 public:
  void use(void* /*stream*/, int threads) override {
    threads_ = threads > 0 ? threads : omp_get_max_threads();
  }
  bool capturing() override { return false; }

  void cut(Job& job, const KernelKey& variant) const override {
    cut_evenly(job, kChunk);
    if (!variant.factored) return;
    // Tall bands keep the partial sums of the columns small beside the tensor.
    job.strip_columns = cpu::kMaxStrip;
    job.band_rows = greater<i64>(128, lesser<i64>(job.band_rows, 1024));
  }

  void prepare(const KernelKey& /*variant*/) override {
    if (kernel_ == nullptr) kernel_ = chosen_set().kernel;
  }

  void run(std::span<const Command> commands) override {
    for (const Command& c : commands) {
      if (c.is_sweep) {
        for_each(c.launch.chunks, 2, [&](i64 chunk) { kernel_(c.variant, c.launch, chunk); });
        continue;
      }
      for (i32 i = 0; c.stage == Stage::kDecide && i < c.launch.tensor_count; ++i) {
        __builtin_prefetch(c.launch.tensors[i].step);
      }
      const bool light = c.stage != Stage::kFoldLines && !c.launch.line_sums;
      for_each(c.teams, light ? kChunk : 2, [&](i64 number) {
        TeamOfOne team;
        run_stage(c.stage, c.launch, number, team);
      });
    }
  }

  void upload(void* to, const void* from, std::size_t bytes) override { download(to, from, bytes); }
  void download(void* to, const void* from, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  volatile Notices* notices() override { return &notices_; }

 private:
  static constexpr i64 kChunk = 1 << 16;

  /// On the calling thread alone if there are fewer than `worth_threads` items.
  template <class Work>
  void for_each(i64 count, i64 worth_threads, Work work) const {
    if (threads_ == 1 || count < worth_threads || forked) {
      for (i64 i = 0; i < count; ++i) work(i);
      return;
    }
    // Neighbours go to one thread, so that its streams run on and what it has prefetched is its own.
    const i64 batch = lesser<i64>(16, 1 + count / (16 * threads_));
    // torch.set_flush_denormal reaches only the thread that calls it.
    std::fenv_t callers;
    std::fegetenv(&callers);
#pragma omp parallel num_threads(threads_)
    {
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&callers);
#pragma omp for schedule(dynamic, batch) nowait
      for (i64 i = 0; i < count; ++i) work(i);
      std::fesetenv(&own);
    }
  }

  cpu::Kernel kernel_ = nullptr;
  int threads_ = 1;
  Notices notices_ = {};
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : runnable_sets()) names.emplace_back(set.name);
  return names;
}

std::string instruction_set() { return chosen_set().name; }

}  // namespace schuss
