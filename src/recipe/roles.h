/// What a parameter does in its model, judged by its name, its shape and the module that owns it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "options/fields.h"
#include "schuss/plan.h"

namespace schuss {

/// In the order of Role.
const Names& role_names();

struct FoundRole {
  Role role;
  std::string reason;  ///< A clause about the tensor, to follow "because".
};
std::vector<FoundRole> roles_of(std::span<const ParameterInfo> parameters);

/// The parts of a name between its dots.
Names components(std::string_view name);

/// How a parameter is a layer's matrix, if it is one that a matrix rule suits.
enum class MatrixForm : std::uint8_t { none, plain, transposed, kernel, stack, transposed_stack };
MatrixForm matrix_form(const ParameterInfo& parameter, Role role);

/// Whether a parameter that has no MatrixForm is nonetheless a stack of a layer's matrices.
enum class Stack : std::uint8_t { no, perhaps, clearly };
Stack as_stack(const ParameterInfo& parameter, Role role);

}  // namespace schuss
