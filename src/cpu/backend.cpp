#include "step/backend.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <cstring>
#include <map>
#include <optional>

#include "cpu/modules.h"

namespace schuss {
namespace {

/// GNU OpenMP hangs in the child of a process that has used it, so a child works on one thread.
std::atomic<bool> forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

/// By a rule's id and the faster loops that they have.
using Modules = std::map<std::pair<int, u32>, const cpu::RuleModule*>;

struct Team : cpu::TeamOfOne {
  const Modules& modules;

  template <RuleCall kCall>
  void call_user_rule(const Launch& l, i32 group, const TensorRecord* t) const {
    modules.at({l.groups[group].rule, 0})->calls[int(kCall)](l, group, t);
  }
};

class CpuBackend final : public Backend {
 public:
  void use(void* /*stream*/, int threads) override {
    threads_ = threads > 0 ? threads : omp_get_max_threads();
  }
  bool capturing() override { return false; }

  void cut(Job& job, const KernelKey& key) const override {
    cut_evenly(job, kChunk);
    if (!key.factored) return;
    // Tall bands keep the partial sums of the columns small beside the tensor.
    job.strip_columns = cpu::kMaxStrip;
    job.band_rows = greater<i64>(128, lesser<i64>(job.band_rows, 1024));
  }

  void prepare_rules(CompiledRules rules) override {
    if (!set_) set_ = cpu::chosen_set();
    for (const RuleInfo* rule : rules) load(*rule, 0);
  }

  void prepare(const KernelKey& key, const RuleInfo& rule) override {
    if (rule.code && !key.measure) load(rule, cpu::loops_for(key));
  }

  void run(std::span<const Command> commands) override {
    for (const Command& c : commands) {
      if (c.is_sweep) {
        const bool is_built_in = c.key.rule < rules::All::kSize;
        const auto* module = is_built_in ? nullptr : modules_.at({c.key.rule, cpu::loops_for(c.key)});
        const cpu::Kernel kernel = set_.value().kernel;
        for_each(c.launch.chunks, 2, [&](i64 chunk) { kernel(c.key, module, c.launch, chunk); });
        continue;
      }
      for (i32 i = 0; c.stage == Stage::kDecide && i < c.launch.tensor_count; ++i) {
        __builtin_prefetch(c.launch.tensors[i].step);
      }
      const bool light = c.stage != Stage::kFoldLines && c.stage != Stage::kRecode && !c.launch.line_sums;
      for_each(c.teams, light ? kChunk : 2, [&](i64 number) {
        Team team = {{}, modules_};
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

  void load(const RuleInfo& rule, u32 loops) {
    if (!modules_.contains({rule.id, loops}))
      modules_[{rule.id, loops}] = &cpu::load_module(rule, set_.value(), loops);
  }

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

  std::optional<cpu::InstructionSet> set_;  ///< Chosen at the first step.
  Modules modules_;
  int threads_ = 1;
  Notices notices_ = {};
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace schuss
