#include "cuda/compiler.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "compile/cache.h"
#include "cuda/libraries.h"
#include "cuda/shape.h"
#include "schuss/value.h"

namespace schuss::cuda {
namespace {

namespace fs = std::filesystem;
using namespace schuss::compile;

// No fused multiply-adds, so that the GPU rounds as the CPU does.
constexpr const char* kOptions[] = {"--std=c++20", "--device-as-default-execution-space", "--fmad=false"};

Source entry_point(const std::string& name, const std::string& parameters, const std::string& call,
                   CompiledRules rules, int blocks_per_sm = 0) {
  std::string text = "#include \"cuda/kernels.h\"\n";
  std::vector<std::string_view> included;  // One header may hold several rules.
  for (const RuleInfo* rule : rules) {
    if (std::ranges::count(included, rule->code->text) == 0) text += included.emplace_back(rule->code->text);
    text += "\ntemplate <> struct schuss::rules::Numbered<" + std::to_string(rule->id) +
            "> { using Type = ::" + rule->code->type + "; };\n";
  }
  const std::string bounds =
      std::to_string(kThreads) + (blocks_per_sm > 0 ? ", " + std::to_string(blocks_per_sm) : "");
  text += "extern \"C\" __global__ void __launch_bounds__(" + bounds + ") " + name +
          "(const schuss::Launch launch" + parameters + ") { schuss::cuda::" + call + "; }\n";
  return {name, text, !rules.empty()};
}

fs::path cache_file(const Source& source, int architecture) {
  static const u64 library = [] {
    u64 state = digest(std::to_string(nvrtc().major) + "." + std::to_string(nvrtc().minor), headers_digest());
    for (const char* option : kOptions) state = digest(option, state);
    return state;
  }();
  const fs::path directory = cache_directory();
  if (directory.empty()) return {};
  return directory / (source.name + "-sm_" + std::to_string(architecture) + "-" +
                      hex(digest(source.text, library)) + ".cubin");
}

int target_for(int architecture) {
  int count = 0;
  nvrtc().nvrtcGetNumSupportedArchs(&count);
  std::vector<int> known(count);
  nvrtc().nvrtcGetSupportedArchs(known.data());
  if (const int target = compatible_architecture(architecture, known)) return target;
  std::string names;
  for (const int one : known) names += " sm_" + std::to_string(one);
  throw Error("NVRTC " + std::to_string(nvrtc().major) + "." + std::to_string(nvrtc().minor) +
              " cannot compile for sm_" + std::to_string(architecture) + ". It knows" + names +
              ". Install a torch built for this GPU.");
}

std::string run_nvrtc(const Source& source, int architecture) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : embedded_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  const std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
  std::vector<const char*> options(std::begin(kOptions), std::end(kOptions));
  options.push_back(target.c_str());

  Program program = nullptr;
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, api.nvrtcDestroyProgram);
  std::size_t size = 0;
  if (api.nvrtcCreateProgram(&program, source.text.c_str(), "kernel.cu", int(names.size()), texts.data(),
                             names.data()) != 0 ||
      api.nvrtcCompileProgram(program, int(options.size()), options.data()) != 0) {
    api.nvrtcGetProgramLogSize(program, &size);
    std::vector<char> log(size + 1);
    api.nvrtcGetProgramLog(program, log.data());
    throw std::runtime_error("NVRTC could not compile " + source.name + ":\n" + log.data());
  }
  api.nvrtcGetCUBINSize(program, &size);
  std::string cubin(size, 0);
  api.nvrtcGetCUBIN(program, cubin.data());
  return cubin;
}

}  // namespace

Source Source::of_sweep(const KernelKey& key, int blocks_per_sm, CompiledRules rules) {
  const auto own = std::ranges::find(rules, key.rule, &RuleInfo::id);
  std::string name = "schuss_sweep";
  std::string members;
  const auto add = [&](const char* type, i64 value) {
    name += "_" + std::to_string(value);
    members += type + ("(" + std::to_string(value)) + "), ";
  };
  for (const i64 value : std::initializer_list<i64>{key.measure, key.rule, key.pass, key.reads, key.writes,
                                                    key.summarise, key.sums, key.factored, key.modifiers}) {
    add("", value);
  }
  add("schuss::formats::Format", key.grad);
  for (const formats::Format format : key.planes) add("schuss::formats::Format", format);
  // Statistics take so many registers that, left to itself, the compiler may fit only one block on an SM.
  if (blocks_per_sm == 0 && key.summarise != 0) blocks_per_sm = 2;
  return entry_point(name, "", "sweep<schuss::KernelKey{" + members + "}>(launch)",
                     {own, own != rules.end() ? 1U : 0U}, key.measure ? 0 : blocks_per_sm);
}

Source Source::of_stages(CompiledRules rules) {
  std::string name = "schuss_stage";
  std::string ids;
  for (const RuleInfo* rule : rules) {
    name += "_" + std::to_string(rule->id);
    ids += (ids.empty() ? "" : ", ") + std::to_string(rule->id);
  }
  return entry_point(name, ", int stage", "stage<" + ids + ">(launch, stage)", rules);
}

int compatible_architecture(int wanted, std::span<const int> known) {
  // Machine code runs on later GPUs of its major version, but that of a Tegra chip only on that chip.
  const auto is_tegra = [](int number) {
    return number == 72 || number == 87 || number == 88 || number == 101;
  };
  int best = 0;
  for (const int one : known) {
    if (one == wanted || (one / 10 == wanted / 10 && one < wanted && !is_tegra(one)))
      best = std::max(best, one);
  }
  return best;
}

Compiled compile(const Source& source, int architecture) {
  architecture = target_for(architecture);
  Compiled compiled = {.file = cache_file(source, architecture)};
  compiled.cubin = read_cached(compiled.file);
  if (!compiled.cubin.empty()) return compiled;
  if (source.has_user_rules && !compiled.file.empty())
    write_file(compiled.file.parent_path() / (source.name + ".cu"), source.text);
  compiled.cubin = run_nvrtc(source, architecture);
  if (!write_cached(compiled.file, compiled.cubin)) compiled.file.clear();
  return compiled;
}

}  // namespace schuss::cuda
