/// Writes the list of sweeps that kernels.cpp instantiates. It comes from `precompile`, so a step that needs
/// a kernel which `precompile` leaves out fails its test.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>

#include "cases.h"
#include "kernels.h"
#include "schuss/runtime.h"
#include "toolkit.h"

int main(int /*count*/, char** arguments) try {
  using namespace emulated;
  load_nvrtc();
  constexpr std::string_view kPrefix = "schuss_sweep_";
  std::set<std::string> names;
  std::vector<Case> all = cases();
  all.insert(all.end(), matrix_cases().begin(), matrix_cases().end());
  for (const Case& c : all) {
    for (const std::string& file : schuss::precompile(10 * kMajor + kMinor, c.options, c.weight, c.grad)) {
      const std::string name = std::filesystem::path(file).filename();
      if (name.starts_with(kPrefix)) names.insert(name.substr(0, name.find('-')));
    }
  }
  std::ofstream out(arguments[1]);
  for (const std::string& name : names) out << "SWEEP(" << name << ", " << key_of(name) << ")\n";
  return out.flush() ? 0 : 1;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
