/// A stand-in for libcuda.so.1, for one host thread. It is stricter than the real one: whatever would wait
/// unasked, or works only by luck, is a fault.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <algorithm>
#include <bit>
#include <cstring>

#include "cases.h"
#include "cubin.h"
#include "grid.h"
#include "kernels.h"
#include "machine.h"

using namespace emulated;

struct CUctx_st {
  Gpu* gpu;
};

struct CUmod_st {
  CUcontext context;
  std::string cubin;
};

struct CUfunc_st {
  CUcontext context;
  const Kernel* kernel;
  Signature signature;
};

struct CUevent_st {
  CUcontext context;
  int pending = 0;
};

namespace {

// Never destroyed, since torch calls the runtime while the process exits.
Machine& machine = *new Machine{.driver_version = CUDA_VERSION};
bool initialised = false;
CUctx_st contexts[] = {{&machine.gpus[0]}, {&machine.gpus[1]}};
std::vector<CUcontext> stack;
std::deque<CUmod_st> modules;
std::deque<CUfunc_st> functions;
std::deque<CUevent_st> events;
std::deque<std::vector<char>> pinned;

CUresult fault(const char* function, const std::string& what) {
  machine.faults.push_back(function + (": " + what));
  return CUDA_ERROR_INVALID_VALUE;
}

#define REQUIRE(condition, what) \
  if (!(condition)) return fault(__func__, what)
#define REQUIRE_CONTEXT() REQUIRE(!stack.empty(), "no context is current")
#define REQUIRE_STREAM(given) \
  REQUIRE_CONTEXT();          \
  REQUIRE(gpu().has(given), "this is not the current stream of the current context")
#define REQUIRE_OWN(handle) REQUIRE((handle)->context == stack.back(), #handle " is of another context")

Gpu& gpu() { return *stack.back()->gpu; }

/// Some calls break a capture on any stream, unless the thread has said that it knows better.
bool is_safe_for_captures() { return machine.relaxed || std::ranges::none_of(machine.gpus, &Gpu::capturing); }

bool is_pinned(const void* start, std::size_t bytes) {
  return std::ranges::any_of(pinned, [&](const std::vector<char>& memory) {
    const std::size_t offset = std::uintptr_t(start) - std::uintptr_t(memory.data());
    return offset <= memory.size() && bytes <= memory.size() - offset;
  });
}

}  // namespace

Machine* emulated_machine() { return &machine; }

CUresult cuDriverGetVersion(int* version) {
  *version = machine.driver_version;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NO_DEVICE        ? "no CUDA-capable device is detected"
          : error == CUDA_ERROR_INVALID_DEVICE ? "invalid device ordinal"
                                               : machine.faults.back().c_str();
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0, "there are no flags");
  initialised = machine.visible_gpus > 0;
  return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE(initialised, "cuInit was not called");
  *device = ordinal;
  return ordinal >= 0 && ordinal < machine.visible_gpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, "it is not emulated");
  *value = major ? kMajor : kMinor;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(context == &contexts[0] || context == &contexts[1], "this is no context");
  stack.push_back(context);
  machine.pushed = stack.size();
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  REQUIRE_CONTEXT();
  *context = stack.back();
  stack.pop_back();
  machine.pushed = stack.size();
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  REQUIRE_CONTEXT();
  REQUIRE(!gpu().capturing(), "this breaks the capture");
  ++machine.counts.waits;
  ++machine.counts.device_waits;
  gpu().run_all();
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  REQUIRE_STREAM(stream);
  REQUIRE(gpu().at(stream).graph == nullptr, "this breaks the capture");
  ++machine.counts.waits;
  gpu().at(stream).run();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  REQUIRE_CONTEXT();
  ++machine.counts.modules;
  *module = &modules.emplace_back(CUmod_st{stack.back(), copy_cubin(image)});
  REQUIRE(!(*module)->cubin.empty(), "this is no cubin");
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  REQUIRE_CONTEXT();
  REQUIRE_OWN(module);
  const std::optional<Signature> signature = signature_of(module->cubin, name);
  REQUIRE(signature, std::string(name) + " is not in the cubin");
  const Kernel* kernel = find_kernel(name);
  REQUIRE(kernel != nullptr, std::string(name) + " is not among what `precompile` gives for cases.h");
  REQUIRE(signature->parameter_sizes == kernel->parameter_sizes,
          "NVRTC and the host compiler disagree about the sizes of the parameters");
  *function = &functions.emplace_back(CUfunc_st{module->context, kernel, *signature});
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  REQUIRE_STREAM(stream);
  REQUIRE_OWN(function);
  REQUIRE(blocks > 0 && blocks < 1U << 31, "the grid is empty or too large");
  REQUIRE(threads > 0 && threads <= function->signature.most_threads, "the block does not suit the kernel");
  REQUIRE(grid_y * grid_z * block_y * block_z == 1 && shared_bytes == 0 && extra == nullptr,
          "such a launch is not emulated");
  // As in the real driver, the cubin says how much of each argument is copied, and that happens at once.
  std::vector<std::vector<char>> copies;
  for (const std::size_t size : function->signature.parameter_sizes) {
    const auto* bytes = static_cast<const char*>(*arguments++);
    copies.emplace_back(bytes, bytes + size);
  }
  ++machine.counts.launches;
  if (machine.skips_work) return CUDA_SUCCESS;
  gpu().at(stream).submit([=]() mutable {
    std::vector<void*> pointers(copies.size());
    std::ranges::transform(copies, pointers.begin(), [](std::vector<char>& copy) { return copy.data(); });
    // A step has few launches, so with plain alternation a kernel could always get the same order.
    static unsigned runs = 0;
    run_grid(blocks, threads, __builtin_parity(runs++) != 0, [&] { function->kernel->run(pointers.data()); });
  });
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned flags) {
  REQUIRE_CONTEXT();
  REQUIRE(is_safe_for_captures(), "this breaks the capture");
  REQUIRE((flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0, "kernels write to this memory, so it must be mapped");
  *memory = pinned.emplace_back(bytes, -1).data();
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  REQUIRE_STREAM(stream);
  REQUIRE(is_pinned(from, bytes), "a copy from pageable memory may wait");
  ++machine.counts.uploads;
  machine.counts.uploaded_bytes += bytes;
  if (machine.skips_work) {
    // A GPU that keeps up. What the host reads back later is then what it has written.
    gpu().at(stream).run();
    std::memcpy(std::bit_cast<void*>(to), from, bytes);
    return CUDA_SUCCESS;
  }
  gpu().at(stream).submit([=] { std::memcpy(std::bit_cast<void*>(to), from, bytes); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  REQUIRE_STREAM(stream);
  gpu().at(stream).submit([=] { std::memcpy(to, std::bit_cast<const void*>(from), bytes); });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  REQUIRE_CONTEXT();
  ++machine.counts.events;
  *event = &events.emplace_back(CUevent_st{stack.back()});
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  REQUIRE_STREAM(stream);
  REQUIRE_OWN(event);
  REQUIRE(gpu().at(stream).graph == nullptr, "a captured event cannot be queried");
  ++event->pending;
  gpu().at(stream).submit([=] { --event->pending; });
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  REQUIRE(is_safe_for_captures(), "this breaks the capture");
  return event->pending > 0 ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  REQUIRE_STREAM(stream);
  *status =
      gpu().at(stream).graph != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  static CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::swap(*mode, current);
  machine.relaxed = current == CU_STREAM_CAPTURE_MODE_RELAXED;
  return CUDA_SUCCESS;
}

/// NVRTC asks any driver that it finds for a private cache, and crashes if this function is missing.
CUresult cuGetExportTable(const void** /*table*/, const CUuuid* /*id*/) { return CUDA_ERROR_NOT_SUPPORTED; }
