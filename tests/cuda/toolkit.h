/// Loads libraries by path. The engine, which asks for them by name, then gets these.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>

namespace emulated {

inline void* load(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

/// As importing torch does. The kernels' cache is the one that the Python tests use too.
inline void load_nvrtc() {
  setenv("SCHUSS_CACHE_DIR", KERNEL_CACHE, 1);
  load(NVRTC_BUILTINS);
  load(NVRTC_LIBRARY);
}

}  // namespace emulated
