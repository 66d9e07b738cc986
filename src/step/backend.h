/// What the step needs from a kind of hardware.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "decide/kernel_key.h"
#include "decide/stages.h"
#include "registry/rule_table.h"
#include "schuss/tensor.h"

namespace schuss {

/// A sweep over `launch.chunks` chunks, or a stage for `teams` teams.
struct Command {
  bool is_sweep = false;
  KernelKey key = {};
  Stage stage = Stage::kDecide;
  i64 teams = 1;
  Launch launch = {};
};

class Backend {
 public:
  virtual ~Backend() = default;

  /// Where the work that follows goes.
  virtual void use(void* stream, int threads) = 0;
  /// Whether that work is being recorded into a graph and not run.
  [[nodiscard]] virtual bool capturing() = 0;

  /// Sets `band_rows` and `strip_columns` from `extents`. Strips are whole blocks wide.
  virtual void cut(Job& job, const KernelKey& key) const = 0;
  /// Does whatever could fail before the stages can run, with these rules beside the built-in ones. Each step
  /// calls it before `prepare`.
  virtual void prepare_rules(CompiledRules rules) = 0;
  /// The same for a sweep.
  virtual void prepare(const KernelKey& key, const RuleInfo& rule) = 0;
  virtual void run(std::span<const Command> commands) = 0;

  /// Ordered with `run`, and does not wait. `from` may be reused at once.
  virtual void upload(void* to, const void* from, std::size_t bytes) = 0;
  /// Waits for this back end's work so far.
  virtual void download(void* to, const void* from, std::size_t bytes) = 0;
  /// Kernels can write these, and the host can read them at any time.
  [[nodiscard]] virtual volatile Notices* notices() = 0;
};

/// Chunks of about `elements` elements: pieces of one row if rows are long, else runs of whole rows.
inline void cut_evenly(Job& job, i64 elements) {
  job.strip_columns = elements;
  job.band_rows = greater<i64>(1, elements / greater<i64>(1, job.extents.columns));
}

std::unique_ptr<Backend> make_cpu_backend();
std::unique_ptr<Backend> make_cuda_backend(int device);
/// Compiles these sweeps and the stages into the cache, without a GPU, and returns their files.
std::vector<std::string> cache_cuda_kernels(std::span<const KernelKey> sweeps, CompiledRules rules,
                                            int architecture);

}  // namespace schuss
