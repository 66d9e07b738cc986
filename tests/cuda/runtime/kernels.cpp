/// Builds a kernel for the host when it is first loaded, and keeps it on disk.
#include "../kernels.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <string>

#include "device_code.h"
#include "machine.h"

namespace emulated {
namespace {

namespace fs = std::filesystem;

void* build(const std::string& name, const std::string& function) {
  const fs::path file = fs::path(HOST_KERNELS) / (name + ".so");
  if (!fs::exists(file)) {
    fs::create_directories(file.parent_path());
    const std::string draft = file.string() + std::to_string(getpid());
    // The engine leaves the source of a kernel with users' rules in its cache.
    const fs::path source = fs::path(std::getenv("SCHUSS_CACHE_DIR")) / (name + ".cu");
    const std::string rules =
        fs::exists(source) ? " -D__global__= '-D__launch_bounds__(...)=' -include '" + source.string() + "'"
                           : "";
    const std::string command =
        "echo 'extern \"C\" void run(void* const* arguments) { emulated::" + function + "(arguments); }' | " +
        "'" HOST_COMPILER
        "' -std=c++20 -Og -ffp-contract=off -fno-math-errno -fno-strict-aliasing -shared -fPIC " +
        "-I '" SOURCE_ROOT "/src' -include '" SOURCE_ROOT "/tests/cuda/device_code.h'" + rules +
        " -x c++ - -o '" + draft + "'";
    if (std::system(command.c_str()) != 0) return nullptr;
    fs::rename(draft, file);
  }
  void* library = dlopen(file.c_str(), RTLD_NOW);
  return library != nullptr ? dlsym(library, "run") : nullptr;
}

}  // namespace

const Kernel* find_kernel(std::string_view name) {
  static std::map<std::string, Kernel> kernels;
  auto& [key, kernel] = *kernels.try_emplace(std::string(name)).first;
  const bool is_stage = key.starts_with("schuss_stage");
  kernel = {key, {sizeof(Launch)}};
  if (is_stage) kernel.parameter_sizes.push_back(sizeof(int));
  if (emulated_machine()->skips_work) return &kernel;
  std::string ids = key.substr(std::min(key.size(), std::size("schuss_stage")));
  std::ranges::replace(ids, '_', ',');
  const std::string function = is_stage ? "stage<" + ids + ">" : "sweep<" + key_of(key) + ">";
  kernel.run = reinterpret_cast<decltype(kernel.run)>(build(key, function));
  return kernel.run != nullptr ? &kernel : nullptr;
}

}  // namespace emulated
