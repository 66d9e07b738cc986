#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "cuda/compiler.h"
#include "cuda/libraries.h"

namespace schuss::cuda {

/// What all optimizers in a process share for one GPU: its context, its kernels and pinned memory. None of it
/// is ever given back, since freeing waits for the device and would break a graph capture in progress.
class Gpu {
 public:
  /// Makes the context current, and lets this thread query events while some stream is being captured.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    int capture_mode_ = kCaptureModeRelaxed;
  };

  static Gpu& at(int index);

  // These need a Scope. A sweep needs its rule only when it is first asked for.
  Function sweep_kernel(const KernelKey& key, int blocks_per_sm, CompiledRules rules = {});
  Function stage_kernel(CompiledRules rules);
  /// Copies through pinned memory that is not used again before the copy has run, and never if `captured`.
  void upload(void* to, const void* from, std::size_t bytes, Stream stream, bool captured);
  /// Host memory that kernels can write.
  void* pinned(std::size_t bytes);

 private:
  struct Staging {
    void* memory;
    std::size_t bytes;
    Event copied;
  };

  explicit Gpu(int index);
  [[nodiscard]] Function load(const Source& source);
  Staging free_staging(std::size_t bytes);

  Context context_ = nullptr;
  int architecture_ = 0;
  std::recursive_mutex mutex_;
  std::deque<std::string> images_;  ///< Kept, as the driver may load a kernel from its image late.
  std::deque<std::pair<std::pair<KernelKey, int>, Function>> sweeps_;
  std::map<std::vector<int>, Function> stages_;  ///< By the ids of their users' rules.
  std::deque<Staging> staging_;                  ///< Longest unused first.
  char* spare_ = nullptr;
  std::size_t spare_bytes_ = 0;
};

}  // namespace schuss::cuda
