/// Our declarations against the toolkit's own, and what a user is told when a library will not do.
#include "cuda/libraries.h"

#include <cuda.h>
#include <nvrtc.h>

#include <iostream>
#include <type_traits>

#include "compile/cache.h"
#include "cuda/compiler.h"
#include "toolkit.h"
#include "training.h"

namespace emulated {
namespace {

/// An enumeration is passed as the int of its size.
template <class T>
struct Plain {
  using Type = T;
};
template <class T>
requires(std::is_enum_v<T> && sizeof(T) == sizeof(int)) struct Plain<T> {
  using Type = int;
};
template <class T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};
template <class Result, class... Parameters>
struct Plain<Result(Parameters...)> {
  using Type = typename Plain<Result>::Type(typename Plain<Parameters>::Type...);
};

// The headers turn a name that a later version has replaced into that version's.
#define EXPANDED(name) #name
#define EXPECT_DECLARED(name, ...)                                                                 \
  EXPECT_TRUE((std::is_same_v<Plain<decltype(&::name)>::Type, decltype(Library::name)>)) << #name; \
  EXPECT_STREQ(#name, EXPANDED(name));

TEST(Declarations, OfTheDriverAreThoseOfItsHeader) {
  using Library = cuda::Driver;
  SCHUSS_DRIVER_FUNCTIONS(EXPECT_DECLARED)
}

TEST(Declarations, OfNvrtcAreThoseOfItsHeader) {
  using Library = cuda::Nvrtc;
  SCHUSS_NVRTC_FUNCTIONS(EXPECT_DECLARED)
}

TEST(Declarations, OfConstantsAreThoseOfTheHeaders) {
  EXPECT_EQ(0, CUDA_SUCCESS);
  EXPECT_EQ(0, NVRTC_SUCCESS);
  EXPECT_EQ(0, CU_STREAM_CAPTURE_STATUS_NONE);
  EXPECT_EQ(cuda::kErrorNotReady, CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuda::kAttributeMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(cuda::kAttributeMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_EQ(cuda::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(cuda::kEventWithoutTiming, CU_EVENT_DISABLE_TIMING);
  EXPECT_EQ(cuda::kHostPortableAndMapped, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
}

TEST(Compiler, GivesAKernelEvenIfTheCacheCannotBeWritten) {
  load_nvrtc();
  setenv("SCHUSS_CACHE_DIR", DRIVER_LIBRARY "/is a file", 1);
  const cuda::Compiled compiled = cuda::compile(cuda::Source::of_sweep({.measure = true}), 90);
  EXPECT_TRUE(compiled.cubin.starts_with("\177ELF"));
  EXPECT_TRUE(compiled.file.empty());
}

TEST(Compiler, BuildsASweepOfARuleFromAHeaderOutsideTheTree) {
  load_nvrtc();
  const std::string text = compile::read_file(EXAMPLE_RULE);
  const RuleInfo rule = {.id = 1000, .code = std::make_shared<RuleCode>(RuleCode{"example::Signum", text})};
  const RuleInfo* const rules[] = {&rule};
  const auto source = cuda::Source::of_sweep({.rule = rule.id, .reads = 3, .writes = 3}, 0, rules);
  EXPECT_TRUE(cuda::compile(source, 90).cubin.starts_with("\177ELF"));
}

TEST(Compiler, TakesTheNewestArchitectureThatRunsOnTheGpu) {
  const int nvrtc_12_8[] = {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120};
  const std::pair<int, int> expected[] = {{90, 90}, {101, 101}, {103, 100}, {121, 120},
                                          {88, 86}, {110, 0},   {130, 0}};
  for (const auto& [gpu, target] : expected)
    EXPECT_EQ(cuda::compatible_architecture(gpu, nvrtc_12_8), target) << gpu;
}

/// A library is loaded once, so each of these needs a process that has not loaded it yet.
class LibrariesDeathTest : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  /// Asked of a fresh process, since this one may have loaded the library by its path.
  static bool is_installed(const std::string& library) {
    return std::system(("LD_PRELOAD=" + library + " /bin/true 2>&1 | grep -q .").c_str()) != 0;
  }

  /// Prints why a step on the GPU is refused, and ends well if the CPU then still takes that step.
  [[noreturn]] static void step_on_the_gpu_and_then_the_cpu() {
    HeapAllocator memory;
    Optimizer optimizer(memory);
    float weight = 3;
    float grad = 1;
    const Group groups[] = {{{{"rule", "sgd"}, {"lr", 1.0}}}};
    for (const Device device : {kGpu, kCpu}) {
      const Parameter parameters[] = {{.weight = {.data = &weight, .device = device},
                                       .grad = TensorView{.data = &grad, .device = device}}};
      try {
        optimizer.step(groups, parameters);
      } catch (const std::exception& error) {
        std::cerr << error.what();
      }
    }
    std::_Exit(weight == 2 ? 0 : 1);
  }
};

#define EXPECT_REFUSAL(set_up, message) \
  EXPECT_EXIT(((set_up), step_on_the_gpu_and_then_the_cpu()), testing::ExitedWithCode(0), message)

TEST_F(LibrariesDeathTest, AMissingDriverSaysWhatToDo) {
  if (is_installed("libcuda.so.1")) GTEST_SKIP() << "this machine has a driver";
  EXPECT_REFUSAL(load_nvrtc(), "driver is missing .*libcuda.so.1.* Install it");
}

TEST_F(LibrariesDeathTest, AMissingNvrtcSaysWhatToDo) {
  if (is_installed("libnvrtc.so.12") || is_installed("libnvrtc.so.13"))
    GTEST_SKIP() << "this machine has a toolkit";
  EXPECT_REFUSAL(machine(), "NVRTC.* is missing. Install a CUDA build of torch");
}

TEST_F(LibrariesDeathTest, ADriverOlderThanNvrtcSaysWhatToDo) {
  EXPECT_REFUSAL((load_nvrtc(), machine().driver_version = 11'080),
                 "supports CUDA 11.8, but NVRTC is from CUDA 1[2-9]. Update the driver");
}

TEST_F(LibrariesDeathTest, ADriverThatSeesNoGpuSaysSo) {
  EXPECT_REFUSAL((load_nvrtc(), machine().visible_gpus = 0), "starting the driver: no CUDA-capable device");
}

}  // namespace
}  // namespace emulated
