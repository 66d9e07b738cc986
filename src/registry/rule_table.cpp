#include "registry/rule_table.h"

#include <deque>

#include "compile/cache.h"
#include "registry/describe.h"
#include "rules/rules.h"
#include "schuss/detail/rule_traits.h"
#include "schuss/options.h"

namespace schuss {
namespace {

u64 digest_of(const RuleCode& code) { return compile::digest(code.text, compile::digest(code.type)); }

class RuleRegistry {
 public:
  /// The current definition of each name. A registration makes a new list, so reading needs no lock.
  struct Listing {
    std::vector<const NamedRule*> rules;
    std::vector<std::string_view> names;
  };

  static RuleRegistry& instance() {
    static auto& registry = *new RuleRegistry;  // A thread may still step while the program exits.
    return registry;
  }

  [[nodiscard]] const Listing& listing() const { return *current_; }

  void add(RuleInfo rule) {
    const std::lock_guard lock(mutex_);
    Listing next = listing();
    const auto position = std::ranges::find(next.names, rule.name) - next.names.begin();
    const NamedRule* earlier = position < std::ssize(next.rules) ? next.rules[position] : nullptr;
    if (earlier != nullptr) {
      if (earlier->rule->digest.empty())
        throw Error("'" + std::string(rule.name) + "' is the name of a built-in rule. Give yours another.");
      if (earlier->rule->digest == rule.digest) return;
      next.rules.erase(next.rules.begin() + position);
      next.names.erase(next.names.begin() + position);
      earlier->is_replaced = true;
    }
    if (rule.code) rule.id = id_for(*rule.code);
    append(std::move(rule), next);
    current_ = &listings_.emplace_back(std::move(next));
  }

 private:
  RuleRegistry() {
    Listing& all = listings_.emplace_back();
    rules::All::each([&]<class Rule>(Rule, int id) {
      if constexpr (Rule::kName != nullptr) {
        RuleInfo rule = describe_rule<Rule>(id);
        rule.is_adam = rules::Adams::kContains<Rule>;
        append(std::move(rule), all);
      } else {
        for (const matrix::Entry& entry : matrix::entries()) {
          if (RuleInfo rule = describe_matrix_rule(entry); rule.id == id) append(std::move(rule), all);
        }
      }
    });
    current_ = &all;
  }

  void append(RuleInfo described, Listing& listing) {
    RuleInfo& rule = rules_.emplace_back(std::move(described));
    for (const rules::Field& field : rule.fields)
      rule.scale_names.push_back(std::string(field.name) + "_scale");
    const auto add_name = [&](std::string_view name, const Dict& preset) {
      NamedRule& named = names_.emplace_back();
      named.name = name;
      named.rule = &rule;
      named.preset = preset;
      listing.rules.push_back(&named);
      listing.names.push_back(name);
    };
    add_name(rule.name, {});
    for (const Alias& alias : aliases()) {
      if (alias.rule == rule.name) add_name(alias.name, alias.preset);
    }
  }

  [[nodiscard]] int id_for(const RuleCode& code) const {
    constexpr int kFirst = 1 << 29;
    int id = kFirst + int(digest_of(code) % kFirst);
    const auto has_other_code = [&](const RuleInfo& rule) {
      return rule.id == id && (rule.code->type != code.type || rule.code->text != code.text);
    };
    while (std::ranges::any_of(rules_, has_other_code)) ++id;
    return id;
  }

  std::mutex mutex_;
  std::deque<RuleInfo> rules_;
  std::deque<NamedRule> names_;
  std::deque<Listing> listings_;
  std::atomic<const Listing*> current_;
};

}  // namespace

RuleInfo describe_matrix_rule(const matrix::Entry& entry) {
  RuleInfo sweeps;
  rules::All::each([&]<class Rule>(Rule, int id) {
    if constexpr (Rule::kName == nullptr) {
      if ((entry.lr == kUnset) == std::is_same_v<Rule, rules::Matrix<true>>) sweeps = describe_rule<Rule>(id);
    }
  });
  sweeps.name = entry.name;
  sweeps.lr = entry.lr;
  sweeps.weight_decay = entry.weight_decay;
  sweeps.matrix = &entry;
  if (entry.momentum != nullptr) sweeps.fields[0].name = entry.momentum;
  return sweeps;
}

std::vector<const RuleInfo*> rules_with_code(std::vector<const RuleInfo*> rules) {
  std::erase_if(rules, [](const RuleInfo* rule) { return !rule->code; });
  std::ranges::sort(rules, {}, &RuleInfo::id);
  const auto have_one_id = [](const RuleInfo* a, const RuleInfo* b) { return a->id == b->id; };
  rules.erase(std::unique(rules.begin(), rules.end(), have_one_id), rules.end());
  return rules;
}

std::span<const NamedRule* const> named_rules() { return RuleRegistry::instance().listing().rules; }

std::vector<std::string_view> rule_names() { return RuleRegistry::instance().listing().names; }

void add_rule(RuleInfo rule) {
  if (rule.code && rule.digest.empty()) rule.digest = compile::hex(digest_of(*rule.code));
  RuleRegistry::instance().add(std::move(rule));
}

detail::RuleTraits detail::rule_traits(std::string_view name) {
  const RuleInfo& rule = *find_rule(std::string(name)).rule;
  const bool projects = rule.matrix != nullptr && rule.matrix->inner != nullptr;
  const RuleInfo& pointwise = projects ? *find_rule(rule.matrix->inner).rule : rule;
  RuleTraits traits = {.base = rule.name,
                       .projected = projects ? rule.matrix->inner : "",
                       .elementwise = rule.passes.size() == 1 && !rule.reads_shape,
                       .reads_ndim = pointwise.reads_ndim || !pointwise.lines.empty(),
                       .adam = pointwise.is_adam,
                       .global_sums = rule.global_sums,
                       .digest = rule.digest};
  for (const rules::Access& pass : rule.passes) {
    if (pass.operation != std::string_view("step")) traits.operations.emplace_back(pass.operation);
  }
  return traits;
}

const NamedRule& find_rule(const Value& name, std::string_view key) {
  const auto& [rules, names] = RuleRegistry::instance().listing();
  const auto* text = name.get_if<std::string>();
  try {
    return *rules[read_choice(key, name, names)];
  } catch (const Error& error) {
    constexpr std::pair<const char*, const char*> kRefused[] = {
        {"LBFGS", "evaluates the loss many times in a step"}, {"SparseAdam", "takes sparse gradients"}};
    for (const auto& [refused, why] : kRefused) {
      if (text == nullptr || lowercase(*text) != lowercase(refused)) continue;
      throw Error(std::string("schuss has no ") + refused + ", which " + why + ". Use torch.optim." +
                  refused + ".");
    }
    throw Error(error.what() +
                std::string(" A rule of your own has to be registered first: import the module "
                            "that defines it, or pass its file to a command with --rules."));
  }
}

}  // namespace schuss
