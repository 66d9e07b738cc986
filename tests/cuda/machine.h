/// What a test sees of the stand-in for libcuda.so.1, and can set.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

namespace emulated {

using Work = std::function<void()>;

struct Gpu {
  /// The host framework's current stream. Work on any other is a fault.
  void* stream = this;
  /// Nothing runs until somebody waits, so memory that the host changes too early gives wrong results.
  std::deque<Work> queue;
  /// While this is set, work goes there.
  std::deque<Work>* graph = nullptr;

  void submit(Work work) { (graph != nullptr ? *graph : queue).push_back(std::move(work)); }

  /// Runs the oldest work, until only this much is left.
  void run(std::size_t left = 0) {
    for (; queue.size() > left; queue.pop_front()) queue.front()();
  }
};

struct Counts {
  int launches = 0, uploads = 0, waits = 0, modules = 0, events = 0;
};

struct Machine {
  int driver_version = 0;
  int visible_gpus = 2;
  Gpu gpus[2];
  Counts counts;
  /// Each misuse of the driver.
  std::vector<std::string> faults;
  /// How many contexts are pushed, and whether the thread's capture mode is changed.
  std::size_t pushed = 0;
  bool relaxed = false;
};

}  // namespace emulated

extern "C" [[gnu::visibility("default")]] emulated::Machine* emulated_machine();
