/// The CUDA driver and NVRTC, loaded at first use. They are declared here so that building needs no toolkit;
/// a test compares each declaration with the toolkit's headers.
#pragma once

#include <cstddef>

// The vendor's own names, so that handles are the very same types.
struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;
struct CUevent_st;
struct _nvrtcProgram;  // NOLINT(bugprone-reserved-identifier)

namespace schuss::cuda {

using Context = CUctx_st*;
using Module = CUmod_st*;
using Function = CUfunc_st*;
using Stream = CUstream_st*;
using Event = CUevent_st*;
using Program = _nvrtcProgram*;
using Address = unsigned long long;

constexpr int kErrorNotReady = 600;
constexpr int kAttributeMajor = 75;
constexpr int kAttributeMinor = 76;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kEventWithoutTiming = 2;
constexpr unsigned kHostPortableAndMapped = 1 | 2;

// Each returns a status, 0 for success. Enumerations are int.
#define SCHUSS_DRIVER_FUNCTIONS(F)                                                                          \
  F(cuInit, unsigned)                                                                                       \
  F(cuDriverGetVersion, int*)                                                                               \
  F(cuGetErrorString, int, const char**)                                                                    \
  F(cuDeviceGet, int*, int)                                                                                 \
  F(cuDeviceGetAttribute, int*, int, int)                                                                   \
  F(cuDevicePrimaryCtxRetain, Context*, int)                                                                \
  F(cuCtxPushCurrent_v2, Context)                                                                           \
  F(cuCtxPopCurrent_v2, Context*)                                                                           \
  F(cuCtxSynchronize, void)                                                                                 \
  F(cuModuleLoadData, Module*, const void*)                                                                 \
  F(cuModuleGetFunction, Function*, Module, const char*)                                                    \
  F(cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, \
    void**, void**)                                                                                         \
  F(cuMemHostAlloc, void**, std::size_t, unsigned)                                                          \
  F(cuMemcpyHtoDAsync_v2, Address, const void*, std::size_t, Stream)                                        \
  F(cuMemcpyDtoHAsync_v2, void*, Address, std::size_t, Stream)                                              \
  F(cuStreamSynchronize, Stream)                                                                            \
  F(cuEventCreate, Event*, unsigned)                                                                        \
  F(cuEventRecord, Event, Stream)                                                                           \
  F(cuEventQuery, Event)                                                                                    \
  F(cuStreamIsCapturing, Stream, int*)                                                                      \
  F(cuThreadExchangeStreamCaptureMode, int*)

#define SCHUSS_NVRTC_FUNCTIONS(F)                                                                        \
  F(nvrtcVersion, int*, int*)                                                                            \
  F(nvrtcGetNumSupportedArchs, int*)                                                                     \
  F(nvrtcGetSupportedArchs, int*)                                                                        \
  F(nvrtcCreateProgram, Program*, const char*, const char*, int, const char* const*, const char* const*) \
  F(nvrtcDestroyProgram, Program*)                                                                       \
  F(nvrtcCompileProgram, Program, int, const char* const*)                                               \
  F(nvrtcGetProgramLogSize, Program, std::size_t*)                                                       \
  F(nvrtcGetProgramLog, Program, char*)                                                                  \
  F(nvrtcGetCUBINSize, Program, std::size_t*)                                                            \
  F(nvrtcGetCUBIN, Program, char*)

#define SCHUSS_DECLARE(name, ...) int (*name)(__VA_ARGS__);  // NOLINT(bugprone-macro-parentheses)

struct Driver {
  SCHUSS_DRIVER_FUNCTIONS(SCHUSS_DECLARE)

  /// Throws unless `status` is success. `doing` completes "CUDA failed while ...".
  void check(int status, const char* doing) const;
};

struct Nvrtc {
  SCHUSS_NVRTC_FUNCTIONS(SCHUSS_DECLARE)
  int major, minor;
};

#undef SCHUSS_DECLARE

/// Both throw Error, saying what to install, if the library is missing or too old.
const Driver& driver();
const Nvrtc& nvrtc();

}  // namespace schuss::cuda
