/// A stand-in for as much of the CUDA runtime as torch needs for memory, streams, events and graphs on one
/// GPU. Device memory is host memory. torch's own kernels cannot run: emulated_gpu.py replaces them.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>

#include "cases.h"
#include "machine.h"

using namespace emulated;

namespace {

using Graph = std::deque<Work>;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kMemoryBytes = std::size_t{8} << 30;

/// The point in a stream at which an event was last recorded.
struct Record {
  Stream* stream = nullptr;
  /// When the stream got there, or zero.
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();

  [[nodiscard]] bool reached() const { return stream == nullptr || *time != Clock::time_point(); }

  void reach() const {
    while (!reached()) stream->run(stream->queue.size() - 1);
  }
};

Record& record_of(cudaEvent_t event) { return *reinterpret_cast<Record*>(event); }

auto& pinned = *new std::map<const char*, std::size_t, std::greater<>>;
cudaError_t last_error = cudaSuccess;
bool operator_failed = false;

Gpu& gpu() {
  static Gpu& only = []() -> Gpu& {
    Machine& machine = *emulated_machine();
    machine.skips_work = std::getenv("SCHUSS_SKIP_KERNELS") != nullptr;
    machine.gpus[0].torch_streams[nullptr];
    return machine.gpus[0];
  }();
  return only;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t wait(bool capturing, const Work& work) {
  if (capturing) return fail(cudaErrorStreamCaptureUnsupported);
  ++emulated_machine()->counts.waits;
  work();
  return std::exchange(operator_failed, false) ? fail(cudaErrorLaunchFailure) : cudaSuccess;
}

bool is_pinned(const void* pointer) {
  const auto* byte = static_cast<const char*>(pointer);
  const auto block = pinned.lower_bound(byte);
  return block != pinned.end() && byte < block->first + block->second;
}

template <class T, class Value>
cudaError_t give(T* out, Value value) {
  if (out != nullptr) *out = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

/// Queues one of torch's operators, which returns whether it has succeeded.
void emulated_enqueue(cudaStream_t stream, bool (*run)(std::size_t), std::size_t number) {
  gpu().at(stream).submit([=] { operator_failed |= !run(number); });
}

void emulated_counts(std::size_t* out) {
  const Counts& counts = emulated_machine()->counts;
  for (const int count : {counts.launches, counts.uploads, counts.waits, counts.device_waits}) *out++ = count;
  *out = counts.uploaded_bytes;
}

// Errors and the device.

/// Each <<<...>>> starts with this, so a kernel of torch's that has not been replaced is an error.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
unsigned __cudaPushCallConfiguration(dim3, dim3, std::size_t, void*) {
  return fail(cudaErrorNoKernelImageForDevice);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : fail(cudaErrorInvalidDevice); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {.name = "Emulated GPU", .totalGlobalMem = kMemoryBytes, .warpSize = 32};
  properties->major = kMajor;
  properties->minor = kMinor;
  properties->multiProcessorCount = 1;
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceSynchronize() {
  return wait(gpu().capturing(), [] {
    ++emulated_machine()->counts.device_waits;
    gpu().run_all();
  });
}

// Memory.

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  if (bytes > kMemoryBytes) return fail(cudaErrorMemoryAllocation);
  // All ones are NaN, so that reading what nobody wrote spoils the result.
  return give(memory, std::memset(std::aligned_alloc(512, (bytes + 511) / 512 * 512), 0xff, bytes));
}

cudaError_t cudaFree(void* memory) {
  const cudaError_t status = cudaDeviceSynchronize();
  if (status == cudaSuccess) std::free(memory);
  return status;
}

cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  const cudaError_t status = cudaMalloc(memory, bytes);
  if (status == cudaSuccess) pinned[static_cast<char*>(*memory)] = bytes;
  return status;
}

cudaError_t cudaFreeHost(void* memory) {
  pinned.erase(static_cast<char*>(memory));
  return cudaFree(memory);
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return give(free, *total = kMemoryBytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {.type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

/// As on a GPU, pageable memory is read at once, and written only after a wait.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  Stream& stream = gpu().at(handle);
  if (kind == cudaMemcpyHostToDevice && !is_pinned(from)) {
    stream.submit([to, copy = std::string(static_cast<const char*>(from), bytes)] {
      std::memcpy(to, copy.data(), copy.size());
    });
    return cudaSuccess;
  }
  if (kind == cudaMemcpyDeviceToHost && !is_pinned(to)) {
    if (stream.graph != nullptr) return fail(cudaErrorStreamCaptureUnsupported);
    stream.run();
    std::memcpy(to, from, bytes);
    return cudaSuccess;
  }
  stream.submit([=] { std::memmove(to, from, bytes); });
  return cudaSuccess;
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return give(least, *greatest = 0); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = reinterpret_cast<cudaStream_t>(new char);
  gpu().torch_streams[*stream];
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Stream& stream = gpu().at(handle);
  return wait(stream.graph != nullptr, [&] { stream.run(); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return gpu().at(stream).queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return give(event, reinterpret_cast<cudaEvent_t>(new Record));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &record_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Stream& stream = gpu().at(handle);
  if (stream.graph != nullptr) return fail(cudaErrorNotSupported);  // A graph has one stream here.
  record_of(event) = {&stream};
  stream.submit([time = record_of(event).time] { *time = Clock::now(); });
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return record_of(event).reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait(false, [&] { record_of(event).reach(); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!record_of(start).reached() || !record_of(end).reached()) return fail(cudaErrorNotReady);
  const std::chrono::duration<float, std::milli> time = *record_of(end).time - *record_of(start).time;
  return give(milliseconds, time.count());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  gpu().at(stream).submit([record = record_of(event)] { record.reach(); });
  return cudaSuccess;
}

// Graphs. None is ever freed.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  gpu().at(stream).graph = new Graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return give(status, gpu().at(stream).graph != nullptr ? cudaStreamCaptureStatusActive
                                                        : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*nodes*/, const cudaGraphEdgeData** /*edges*/,
                                     std::size_t* node_count) {
  give(id, reinterpret_cast<std::uintptr_t>(gpu().at(stream).graph));
  give(graph, reinterpret_cast<cudaGraph_t>(gpu().at(stream).graph));
  give(node_count, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return give(graph, reinterpret_cast<cudaGraph_t>(std::exchange(gpu().at(stream).graph, nullptr)));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, std::size_t* count) {
  return give(count, reinterpret_cast<Graph*>(graph)->size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return give(executable, reinterpret_cast<cudaGraphExec_t>(graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const Work& work : *reinterpret_cast<Graph*>(executable)) gpu().at(stream).submit(work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t /*graph*/) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t /*executable*/) { return cudaSuccess; }

}  // extern "C"
