/// A matrix rule's state with one value per element, which `state_dtype` may narrow. The rule sees it in
/// fp32.
#pragma once

#include <vector>

#include "rules/rule.h"
#include "schuss/convert.h"

namespace schuss::matrix {

inline constexpr rules::Field kDionMoments[] = {{"momentum", rules::Field::kSigned}};
inline constexpr rules::Field kShampooMoments[] = {{"filtered_grad", rules::Field::kSigned},
                                                   {"adagrad", rules::Field::kNonNegative}};
inline constexpr rules::Field kSoapMoments[] = {{"exp_avg", rules::Field::kSigned},
                                                {"exp_avg_sq", rules::Field::kNonNegative}};

/// A moment's way from fp32 `values` to a narrow format, which rounds at random, or back.
struct Recoding {
  TensorView values;
  StoredField stored;
  rules::Field::Kind kind;
  bool encodes;
  u32 noise_key;
};

inline bool is_narrow(const Value& state_dtype) {
  return !state_dtype.is_none() && state_dtype != Value("fp32");
}

/// The tensor that stores it, and after that its scales if it has any.
std::vector<StateSpec> moment_specs(const rules::Field& moment, const Shape& shape, const Value& state_dtype);

}  // namespace schuss::matrix
