#include "cpu/modules.h"

#include <map>
#include <mutex>

#include "compile/cpu_compiler.h"

namespace schuss::cpu {

u32 loops_for(const KernelKey& key) {
  if ((key.writes & rules::kWeight) == 0 || key.modifiers != 0 || key.summarise != 0) return 0;
  const bool has_two_fields_at_most = key.reads < rules::kField2;
  return (key.grad == formats::kBf16 ? kDirectLoops : 0) |
         (key.planes[1] >= formats::kSignedInt8 && has_two_fields_at_most ? kInt8Loops : 0);
}

const RuleModule& load_module(const RuleInfo& rule, const InstructionSet& set, u32 loops) try {
  for (const auto& [build, module] : rule.code->modules) {
    if (build == set.build) return *module;
  }
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::tuple<int, std::string, u32>, const RuleModule*>;
  const std::lock_guard lock(mutex);
  const RuleModule*& module = loaded[{rule.id, set.name, loops}];
  if (module != nullptr) return *module;
  const std::string source = "#include \"cpu/rule_loops.h\"\n" + rule.code->text +
                             "\nextern \"C\" [[gnu::visibility(\"default\")]] const schuss::cpu::RuleModule "
                             "schuss_module = schuss::cpu::module_of<" +
                             rule.code->type + ", " + std::to_string(loops) + ">();\n";
  module = static_cast<const RuleModule*>(compile::load_symbol(source, set.flags, "schuss_module"));
  return *module;
} catch (const Error& error) {
  throw Error(rule.origin + ": the rule '" + rule.name + "' cannot be compiled for the CPU: " + error.what());
}

}  // namespace schuss::cpu
