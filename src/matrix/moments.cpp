#include "matrix/moments.h"

#include "matrix/rule.h"

namespace schuss::matrix {

/// As SGD stores its momentum, whose types and shapes are those of any other moment.
std::vector<StateSpec> moment_specs(const rules::Field& moment, const Shape& shape,
                                    const Value& state_dtype) {
  if (!is_narrow(state_dtype) || moment.kind == rules::Field::kWeightLike)
    return {{moment.name, StateSpec::element, DType::float32, shape}};
  std::vector<StateSpec> specs =
      state_specs({{"rule", "sgd"}, {"momentum", 0.5}, {"state_dtype", state_dtype}}, DType::float32, shape);
  std::erase_if(specs, [](const StateSpec& spec) { return spec.extent == StateSpec::scalar; });
  for (StateSpec& spec : specs)
    spec.name = spec.extent == StateSpec::block ? interned(moment.name + std::string("_scale")) : moment.name;
  return specs;
}

}  // namespace schuss::matrix
