#include "step/backend.h"

#include <algorithm>
#include <new>
#include <optional>

#include "compile/cache.h"
#include "cuda/gpu.h"
#include "cuda/launch_options.h"
#include "cuda/shape.h"
#include "schuss/value.h"

namespace schuss {
namespace cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int device) : gpu_(Gpu::at(device)) {
    const Gpu::Scope scope(gpu_);
    notices_ = new (gpu_.pinned(ceil_div(sizeof(Notices), 64) * 64)) Notices{};
  }

  void use(void* stream, int /*threads*/) override { stream_ = static_cast<Stream>(stream); }

  bool capturing() override {
    const Gpu::Scope scope(gpu_);
    int status = 0;
    driver().check(driver().cuStreamIsCapturing(stream_, &status),
                   "asking whether a graph is being captured");
    return status != 0;
  }

  void cut(Job& job, const KernelKey& key) const override {
    // A rule's own sums keep their order under any tuning. Statistics cost a block time at its end.
    cut_evenly(job, key.measure     ? options_.measure_chunk
                    : key.sums != 0 ? 16384
                                    : options_.update_chunk * (key.summarise != 0 ? 2 : 1));
    if (!key.factored) return;
    job.strip_columns = formats::kBlock;
    job.band_rows = 128;
  }

  void prepare(const KernelKey& key, const RuleInfo& /*rule*/) override {
    const Gpu::Scope scope(gpu_);
    gpu_.sweep_kernel(key, options_.blocks_per_sm, rules_);
  }

  void prepare_rules(CompiledRules rules) override {
    if (stages_ != nullptr && std::ranges::equal(rules, rules_)) return;
    const Gpu::Scope scope(gpu_);
    stages_ = gpu_.stage_kernel(rules);
    rules_.assign(rules.begin(), rules.end());
  }

  void run(std::span<const Command> commands) override {
    const Gpu::Scope scope(gpu_);
    last_stream_ = stream_;
    for (const Command& command : commands) {
      Launch launch = command.launch;
      int stage = static_cast<int>(command.stage);
      void* arguments[] = {&launch, &stage};
      const Function kernel =
          command.is_sweep ? gpu_.sweep_kernel(command.key, options_.blocks_per_sm) : stages_;
      const auto blocks = static_cast<unsigned>(command.is_sweep ? launch.chunks : command.teams);
      driver().check(
          driver().cuLaunchKernel(kernel, blocks, 1, 1, kThreads, 1, 1, 0, stream_, arguments, nullptr),
          "launching a kernel");
    }
  }

  void upload(void* to, const void* from, std::size_t bytes) override {
    const Gpu::Scope scope(gpu_);
    const bool captured = capturing();
    in_graph_ |= captured;
    last_stream_ = stream_;
    gpu_.upload(to, from, bytes, stream_, captured);
  }

  void download(void* to, const void* from, std::size_t bytes) override {
    if (bytes == 0) return;
    if (capturing())
      throw Error("values cannot be read from the GPU while a graph is being captured. Ask after a replay.");
    const Gpu::Scope scope(gpu_);
    // A graph may have been replayed on any stream, and an earlier stream may have been destroyed.
    if (in_graph_ || last_stream_.value_or(stream_) != stream_)
      driver().check(driver().cuCtxSynchronize(), "waiting for the GPU");
    last_stream_.reset();
    driver().check(driver().cuMemcpyDtoHAsync_v2(to, reinterpret_cast<Address>(from), bytes, stream_),
                   "reading results");
    driver().check(driver().cuStreamSynchronize(stream_), "waiting for the stream");
  }

  volatile Notices* notices() override { return notices_; }

 private:
  const LaunchOptions options_ = LaunchOptions::from_environment();
  Gpu& gpu_;
  Function stages_ = nullptr;
  std::vector<const RuleInfo*> rules_;  ///< Those that `stages_` has beside the built-in ones.
  Notices* notices_;
  Stream stream_ = nullptr;
  std::optional<Stream> last_stream_;  ///< Of work that has not been waited for.
  bool in_graph_ = false;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(int device) { return std::make_unique<cuda::CudaBackend>(device); }

std::vector<std::string> cache_cuda_kernels(std::span<const KernelKey> sweeps, CompiledRules rules,
                                            int architecture) {
  std::vector<cuda::Source> sources;
  sources.reserve(sweeps.size() + 1);
  const int blocks_per_sm = cuda::LaunchOptions::from_environment().blocks_per_sm;
  for (const KernelKey& key : sweeps) sources.push_back(cuda::Source::of_sweep(key, blocks_per_sm, rules));
  // Last, since it takes the longest, and a cache that cannot be written should be named before that.
  sources.push_back(cuda::Source::of_stages(rules));
  std::vector<std::string> files;
  for (const cuda::Source& source : sources) {
    files.push_back(cuda::compile(source, architecture).file);
    if (!files.back().empty()) continue;
    throw Error("the kernel cache '" + compile::cache_directory().string() +
                "' cannot be written. Set SCHUSS_CACHE_DIR to a folder that can.");
  }
  std::rotate(files.begin(), files.end() - 1, files.end());
  return files;
}

}  // namespace schuss
