#include "cuda/libraries.h"

#include <dlfcn.h>

#include <string>

#include "schuss/value.h"

namespace schuss::cuda {
namespace {

template <class Pointer>
void resolve(void* library, const char* name, Pointer& function, const char* remedy) {
  function = reinterpret_cast<Pointer>(dlsym(library, name));
  if (function == nullptr)
    throw Error(std::string("a CUDA library is too old: it lacks ") + name + ". " + remedy);
}

#define SCHUSS_RESOLVE(name, ...) resolve(library, #name, table.name, kRemedy);

Driver load_driver() {
  constexpr const char* kRemedy = "Update the NVIDIA driver, or move the parameters to the CPU.";
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw Error(std::string("the NVIDIA driver is missing (") + dlerror() +
                "). Install it, give a container access to the GPU, or move the parameters to the CPU.");
  }
  Driver table = {};
  SCHUSS_DRIVER_FUNCTIONS(SCHUSS_RESOLVE)
  int version = 0;
  table.check(table.cuDriverGetVersion(&version), "asking for the driver's version");
  // Machine code runs on any driver of its major version.
  if (version / 1000 < nvrtc().major) {
    throw Error("the NVIDIA driver supports CUDA " + std::to_string(version / 1000) + "." +
                std::to_string(version % 1000 / 10) + ", but NVRTC is from CUDA " +
                std::to_string(nvrtc().major) +
                ". Update the driver, or install a torch built for the older CUDA.");
  }
  table.check(table.cuInit(0), "starting the driver");
  return table;
}

Nvrtc load_nvrtc() {
  constexpr const char* kRemedy =
      "Install a CUDA build of torch, which ships NVRTC, or put libnvrtc.so.12 or later on LD_LIBRARY_PATH.";
  void* library = nullptr;
  // The copy that torch has loaded comes first, as that one is known to suit the driver.
  for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"}) {
      if (library == nullptr) library = dlopen(name, flags);
    }
  }
  if (library == nullptr)
    throw Error(std::string("NVRTC, which compiles the GPU kernels, is missing. ") + kRemedy);
  Nvrtc table = {};
  SCHUSS_NVRTC_FUNCTIONS(SCHUSS_RESOLVE)
  table.nvrtcVersion(&table.major, &table.minor);
  if (table.major < 12) throw Error(std::string("NVRTC is too old for C++20. ") + kRemedy);
  return table;
}

}  // namespace

void Driver::check(int status, const char* doing) const {
  if (status == 0) return;
  const char* text = nullptr;
  cuGetErrorString(status, &text);
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " +
                           (text != nullptr ? text : "unknown error") + " (" + std::to_string(status) + ").");
}

const Driver& driver() {
  static const Driver table = load_driver();
  return table;
}

const Nvrtc& nvrtc() {
  static const Nvrtc table = load_nvrtc();
  return table;
}

}  // namespace schuss::cuda
