#include "matrix/user_rule.h"
#include "recipe/settings.h"
#include "recipe/user_rules.h"

namespace schuss::detail {

void register_matrix_rule(UserRule rule, bool reads_weight, MatrixFunctions& functions) {
  const Dict none;
  Dict cuts;
  OptionReader reader(none, none, &cuts);
  const matrix::Cuts described(reader, false);
  for (UserOption& option : rule.options) {
    option.keeps_type = true;
    if (cuts.find(option.name) == nullptr) continue;
    throw Error("the option '" + option.name +
                "' belongs to the engine, which cuts a parameter into matrices by it. Rename it.");
  }
  RuleInfo info = describe_matrix_rule(matrix::user_entry(rule, reads_weight, functions));
  info.fields[0] = {"weight", rules::Field::kScratch};  // In the place of a momentum.
  register_user_rule(rule, std::move(info));
}

std::vector<Shape> matrix_stacks(const Options& options, const Shape& parameter) {
  std::vector<Shape> shapes;
  for (const matrix::MatrixStack& part : Settings(options).matrix->parts(TensorView{.shape = parameter}))
    shapes.push_back(part.shape);
  return shapes;
}

std::vector<StateSpec> user_state_specs(const UserField& field, const Shape& shape,
                                        const Value& state_dtype) {
  std::vector<StateSpec> specs = matrix::moment_specs(matrix::field_of(field), shape, state_dtype);
  for (StateSpec& spec : specs) spec.owned = true;
  return specs;
}

}  // namespace schuss::detail
