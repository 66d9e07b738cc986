#include "cuda/gpu.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace schuss::cuda {

Gpu::Scope::Scope(const Gpu& gpu) {
  driver().check(driver().cuCtxPushCurrent_v2(gpu.context_), "entering the GPU's context");
  driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

Gpu::Scope::~Scope() {
  Context left = nullptr;
  driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  driver().cuCtxPopCurrent_v2(&left);
}

Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, Gpu*>;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = all[index];
  if (gpu == nullptr) gpu = new Gpu(index);
  return *gpu;
}

Gpu::Gpu(int index) {
  const Driver& api = driver();
  int device = 0;
  int major = 0;
  int minor = 0;
  api.check(api.cuDeviceGet(&device, index), "looking for the parameter's GPU");
  api.check(api.cuDeviceGetAttribute(&major, kAttributeMajor, device), "asking for the GPU's architecture");
  api.check(api.cuDeviceGetAttribute(&minor, kAttributeMinor, device), "asking for the GPU's architecture");
  architecture_ = 10 * major + minor;
  // The primary context is the one that torch and the CUDA runtime use.
  api.check(api.cuDevicePrimaryCtxRetain(&context_, device), "opening the GPU's context");
}

Function Gpu::load(const Source& source) {
  const Driver& api = driver();
  Module module = nullptr;
  Function function = nullptr;
  const std::string& image = images_.emplace_back(compile(source, architecture_).cubin);
  api.check(api.cuModuleLoadData(&module, image.data()), "loading a kernel");
  api.check(api.cuModuleGetFunction(&function, module, source.name.c_str()), "loading a kernel");
  return function;
}

Function Gpu::sweep_kernel(const KernelKey& key, int blocks_per_sm, CompiledRules rules) {
  const std::lock_guard lock(mutex_);
  const std::pair wanted(key, blocks_per_sm);
  for (const auto& [known, function] : sweeps_) {
    if (known == wanted) return function;
  }
  return sweeps_.emplace_back(wanted, load(Source::of_sweep(key, blocks_per_sm, rules))).second;
}

Function Gpu::stage_kernel(CompiledRules rules) {
  const std::lock_guard lock(mutex_);
  std::vector<int> ids;
  for (const RuleInfo* rule : rules) ids.push_back(rule->id);
  Function& stages = stages_[ids];
  if (stages == nullptr) stages = load(Source::of_stages(rules));
  return stages;
}

void* Gpu::pinned(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > spare_bytes_) {
    // Pinning takes milliseconds, so it is done for many steps' tables at a time.
    const std::size_t size = std::max<std::size_t>(8 * bytes, 4 << 20);
    void* memory = nullptr;
    driver().check(driver().cuMemHostAlloc(&memory, size, kHostPortableAndMapped), "pinning host memory");
    spare_ = static_cast<char*>(memory);
    spare_bytes_ = size;
  }
  spare_ += bytes;
  spare_bytes_ -= bytes;
  return spare_ - bytes;
}

Gpu::Staging Gpu::free_staging(std::size_t bytes) {
  const Driver& api = driver();
  bytes = std::bit_ceil(std::max<std::size_t>(bytes, 4096));
  const auto oldest = std::ranges::find(staging_, bytes, &Staging::bytes);
  if (oldest != staging_.end() && api.cuEventQuery(oldest->copied) != kErrorNotReady) {
    const Staging staging = *oldest;
    staging_.erase(oldest);
    return staging;
  }
  Staging staging = {pinned(bytes), bytes};
  api.check(api.cuEventCreate(&staging.copied, kEventWithoutTiming), "creating an event");
  return staging;
}

void Gpu::upload(void* to, const void* from, std::size_t bytes, Stream stream, bool captured) {
  const Driver& api = driver();
  const std::lock_guard lock(mutex_);
  const Staging staging = free_staging(bytes);
  std::memcpy(staging.memory, from, bytes);
  api.check(api.cuMemcpyHtoDAsync_v2(reinterpret_cast<Address>(to), staging.memory, bytes, stream),
            "uploading a table");
  if (captured) return;
  api.check(api.cuEventRecord(staging.copied, stream), "recording an event");
  staging_.push_back(staging);
}

}  // namespace schuss::cuda
