#include "matrix/user_rule.h"

#include <algorithm>

#include "formats/noise.h"
#include "options/user_options.h"

namespace schuss::matrix {
namespace {

struct Definition {
  detail::UserRule user;
  bool reads_weight;
  detail::MatrixFunctions& functions;
  std::vector<rules::Field> fields = {};
  Entry entry = {};
};

/// The number that a schedule drives: one of 'betas', or else the first of `names` that holds a number.
Value* scheduled(Dict& options, List& betas, std::size_t beta, std::initializer_list<const char*> names) {
  if (betas.size() > beta) return &betas[beta];
  for (const char* name : names) {
    const Value* value = options.find(name);
    if (value != nullptr && (value->get_if<double>() != nullptr || value->get_if<std::int64_t>() != nullptr))
      return &options[name];
  }
  return nullptr;
}

class UserRule final : public Rule {
 public:
  UserRule(OptionReader& option, const Definition& definition)
      : Rule(option, false, definition.fields), definition_(definition) {
    host_keeps_state = true;
    sweeps.copies_weight = definition.reads_weight;
    for (const detail::UserOption& own : definition.user.options)
      options_[own.name] = read_user_option(option, own);
    with_scheduled(options_, [&](Value& number, std::size_t beta) {
      (beta == 0 ? sweeps.inner_momentum : sweeps.inner_beta2) = read_number("betas", number);
    });
  }

  bool update_parameter(MatrixContext& context, const MatrixStep& step,
                        std::span<const TensorView> /*state*/) const override {
    detail::MatrixCall call = {
        definition_.entry.name, context.host(), step.id, step.count, step.seed, options_};
    with_scheduled(call.options, [&](Value& number, std::size_t beta) {
      const double now = beta == 0 ? step.momentum : step.beta2;
      if (now != read_number("betas", number)) number = now;
    });
    call.options["lr"] = step.lr;
    call.options["weight_decay"] = step.weight_decay;
    std::ranges::copy(parts(step.x), std::back_inserter(call.grads));
    if (definition_.reads_weight) std::ranges::copy(parts(step.weight), std::back_inserter(call.weights));
    u32 draws = 0;
    call.recode = [&](std::string_view name, const TensorView& values, const StoredField& stored,
                      bool encodes) {
      const auto field = std::ranges::find(definition_.fields, without_part(name), &rules::Field::name);
      step.recode({values, stored, field->kind, encodes, formats::noise_key(step.seed, draws++, step.count)});
    };
    definition_.functions.update(call);
    return true;
  }

 private:
  /// Calls `visit(number, 0)` for the momentum and `visit(number, 1)` for the second beta, if it has them.
  template <class Visit>
  static void with_scheduled(Dict& options, Visit visit) {
    const Value* given = options.find("betas");
    List betas = given != nullptr && given->get_if<List>() != nullptr ? *given->get_if<List>() : List();
    if (Value* number = scheduled(options, betas, 0, {"momentum", "beta1"})) visit(*number, 0);
    if (Value* number = scheduled(options, betas, 1, {"beta2"})) visit(*number, 1);
    if (!betas.empty()) options["betas"] = std::move(betas);
  }

  [[nodiscard]] std::vector<StateSpec> state(const Shape& matrix) const override {
    const std::vector<Shape> shapes =
        definition_.functions.state_shapes(definition_.entry.name, matrix, options_);
    std::vector<StateSpec> specs;
    for (const rules::Field& field : definition_.fields)
      specs.push_back(floats(field.name, shapes.empty() ? matrix : shapes.at(specs.size())));
    return specs;
  }

  /// Nothing is known of the function, so it counts as one product of the matrix with itself.
  [[nodiscard]] double work(const Shape& matrix) const override {
    return 2.0 * double(matrix.elements()) * double(lesser(matrix[0], matrix[1]));
  }

  /// The function's copies of its arguments, its result and one temporary.
  [[nodiscard]] WorkingMemory memory(const MatrixContext& /*context*/, const Shape& matrix) const override {
    return {.host = (4 + std::ssize(definition_.fields)) * matrix.elements()};
  }

  const Definition& definition_;
  Dict options_;
};

}  // namespace

rules::Field field_of(const detail::UserField& field) {
  constexpr std::string_view kKinds[] = {"signed", "nonnegative", "weight"};
  return {interned(field.name), rules::Field::Kind(read_choice(field.name, field.kind, kKinds))};
}

const Entry& user_entry(const detail::UserRule& rule, bool reads_weight, detail::MatrixFunctions& functions) {
  auto& definition = *new Definition{rule, reads_weight, functions};
  std::ranges::transform(rule.fields, std::back_inserter(definition.fields), field_of);
  return definition.entry = {
             .name = interned(lowercase(rule.name)),
             .lr = rule.lr,
             .weight_decay = rule.weight_decay,
             .make = [&definition](
                         OptionReader& option) { return std::make_shared<UserRule>(option, definition); },
             .moments = definition.fields};
}

}  // namespace schuss::matrix
