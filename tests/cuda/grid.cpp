#include "grid.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <span>

namespace emulated {
namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kMostThreads = 1024;
/// Not a power of two, or the tops of all stacks would share a few cache sets.
constexpr std::size_t kStackBytes = (64 << 10) + 448;

using Resumption = void* [5];

struct Stop {
  enum Kind : std::uint8_t { kEnd, kShuffle, kBarrier } kind;
  int line;

  bool operator==(const Stop&) const = default;
};

struct Thread {
  Resumption resumption;
  bool started;
  Stop stop;
  int distance;
  std::uint64_t offered, received;
};

Thread threads[kMostThreads];
Resumption scheduler;
const std::function<void()>* body;

// swapcontext makes a system call each time, and a small test switches millions of times.
// Callers must assume that these change any register and any memory.
#if __has_attribute(noipa)
#define SWITCHES [[gnu::noipa]]
#else
#define SWITCHES [[gnu::noinline]]
#endif

SWITCHES void jump(Resumption to) { __builtin_longjmp(to, 1); }

SWITCHES void pause(Stop stop) {
  Thread& thread = threads[threadIdx.x];
  thread.stop = stop;
  if (__builtin_setjmp(thread.resumption) == 0) jump(scheduler);
}

void live() {
  for (;;) {
    (*body)();
    pause({Stop::kEnd});
  }
}

SWITCHES void start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = new char[kStackBytes], .ss_size = kStackBytes};
  makecontext(&context, live, 0);
  threads[threadIdx.x].started = true;
  setcontext(&context);
}

SWITCHES void resume(unsigned number) {
  threadIdx.x = number;
  if (__builtin_setjmp(scheduler) != 0) return;
  threads[number].started ? jump(threads[number].resumption) : start();
}

[[noreturn]] void fail(const char* why) {
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, why);
  std::abort();
}

Stop common_stop(std::span<const Thread> team) {
  constexpr const char* kNames[] = {"the end", "a shuffle", "a barrier"};
  const Stop first = team[0].stop;
  for (const Thread& thread : team) {
    if (thread.stop == first) continue;
    std::fprintf(stderr, "thread %td is at %s (line %d), but thread %td at %s (line %d)\n",
                 team.data() - threads, kNames[first.kind], first.line, &thread - threads,
                 kNames[thread.stop.kind], thread.stop.line);
    fail("its threads have diverged");
  }
  return first;
}

unsigned in_turn(unsigned i, unsigned count, bool backwards) { return backwards ? count - 1 - i : i; }

/// Up to a barrier or the end.
void run_warp(unsigned warp, bool backwards) {
  const std::span lanes(threads + warp * kLanes, kLanes);
  for (;;) {
    for (unsigned i = 0; i < kLanes; ++i) resume(warp * kLanes + in_turn(i, kLanes, backwards));
    if (common_stop(lanes).kind != Stop::kShuffle) return;
    for (unsigned i = 0; i < kLanes; ++i) lanes[i].received = lanes[i ^ lanes[i].distance].offered;
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned count, bool backwards, const std::function<void()>& kernel) {
  if (count % kLanes != 0 || count > kMostThreads) fail("it must be whole warps, and at most 32");
  body = &kernel;
  const unsigned warps = count / kLanes;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = in_turn(block, blocks, backwards);
    do {
      for (unsigned i = 0; i < warps; ++i) run_warp(in_turn(i, warps, backwards), backwards);
    } while (common_stop({threads, count}).kind == Stop::kBarrier);
  }
}

std::uint64_t exchange(unsigned mask, std::uint64_t offered, int distance, int line) {
  if (mask != ~0U || unsigned(distance) >= kLanes) fail("only shuffles over one whole warp are emulated");
  Thread& thread = threads[threadIdx.x];
  thread.offered = offered;
  thread.distance = distance;
  pause({Stop::kShuffle, line});
  return thread.received;
}

void barrier(int line) { pause({Stop::kBarrier, line}); }

}  // namespace emulated
