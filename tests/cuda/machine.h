/// What a test sees of the stand-in for libcuda.so.1, and can set.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace emulated {

using Work = std::function<void()>;

struct Stream {
  /// Nothing runs until somebody waits, so memory that the host changes too early gives wrong results.
  std::deque<Work> queue;
  /// While this is set, work goes there.
  std::deque<Work>* graph = nullptr;

  void submit(Work work) { (graph != nullptr ? *graph : queue).push_back(std::move(work)); }

  /// Runs the oldest work, until only this much is left.
  void run(std::size_t left = 0) {
    while (queue.size() > left) {
      const Work work = std::move(queue.front());
      queue.pop_front();
      work();
    }
  }
};

/// A C++ test uses the GPU itself as its one stream. Under torch, each stream has a queue of its own.
struct Gpu : Stream {
  /// The C++ test's current stream. Work on any other is a fault.
  void* stream = this;
  std::map<void*, Stream> torch_streams;

  [[nodiscard]] bool has(void* handle) const {
    return torch_streams.empty() ? handle == stream : torch_streams.contains(handle);
  }

  Stream& at(void* handle) { return torch_streams.empty() ? *this : torch_streams.at(handle); }

  [[nodiscard]] bool capturing() const {
    return graph != nullptr || std::ranges::any_of(torch_streams, [](const auto& entry) {
             return entry.second.graph != nullptr;
           });
  }

  void run_all() {
    run();
    for (auto& entry : torch_streams) entry.second.run();
  }
};

struct Counts {
  int launches = 0, uploads = 0, waits = 0, modules = 0, events = 0;
  int device_waits = 0;  ///< Those of `waits` that are for every stream.
  std::size_t uploaded_bytes = 0;
};

struct Machine {
  int driver_version = 0;
  int visible_gpus = 2;
  Gpu gpus[2];
  Counts counts;
  /// For timing the host: launches are checked and counted but do nothing, and uploads happen at once.
  bool skips_work = false;
  /// Each misuse of the driver.
  std::vector<std::string> faults;
  /// How many contexts are pushed, and whether the thread's capture mode is changed.
  std::size_t pushed = 0;
  bool relaxed = false;
};

}  // namespace emulated

extern "C" [[gnu::visibility("default")]] emulated::Machine* emulated_machine();
