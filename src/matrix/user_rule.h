/// A matrix rule that hands each parameter to a function of the front end.
#pragma once

#include "matrix/rule.h"
#include "schuss/detail/user_matrix_rule.h"

namespace schuss::matrix {

rules::Field field_of(const detail::UserField& field);

/// It lasts as long as the program, as the table of rules does.
const Entry& user_entry(const detail::UserRule& rule, bool reads_weight, detail::MatrixFunctions& functions);

}  // namespace schuss::matrix
