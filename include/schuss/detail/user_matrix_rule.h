/// A matrix rule that is a function of the front end. This is no public interface, and may change.
#pragma once

#include <functional>

#include "schuss/algebra.h"
#include "schuss/convert.h"
#include "schuss/detail/user_rule.h"
#include "schuss/host.h"

namespace schuss::detail {

/// One parameter's step, on its owner.
struct MatrixCall {
  std::string_view rule;
  Allocator& host;
  std::size_t parameter;
  std::int64_t count;  ///< Of its updates, this one included.
  std::int64_t seed;   ///< The same on every rank, and another for each parameter.
  Dict options;        ///< The function's own, with "lr" and "weight_decay", as schedules have them now.
  /// A stack for each block of 'split_sizes', in float32. The first two dimensions count its matrices. There
  /// are no weights unless the rule reads them.
  std::vector<Array> grads, weights;
  /// Takes the state of this name from float32 `values` to a narrow format, rounding at random, or back.
  std::function<void(std::string_view name, const TensorView& values, const StoredField& stored,
                     bool encodes)>
      recode;
};

/// The front end. It keeps these rules' state itself, since a function may give that any shape.
class MatrixFunctions {
 public:
  virtual ~MatrixFunctions() = default;

  /// Leaves in `call.grads` the change that a learning rate of 1 would make. It must not throw.
  virtual void update(const MatrixCall& call) = 0;
  /// The shape that each state has for one matrix, or nothing for the shapes that they start with.
  virtual std::vector<Shape> state_shapes(std::string_view rule, const Shape& matrix,
                                          const Dict& options) = 0;
};

/// `functions` has to last as long as the program. Throws Error for a name that is taken.
void register_matrix_rule(UserRule rule, bool reads_weight, MatrixFunctions& functions);

/// The shape of each of MatrixCall::grads, for a parameter under these options.
std::vector<Shape> matrix_stacks(const Options& options, const Shape& parameter);

/// The tensor that stores a state of this shape, and after that its scales if it has any.
std::vector<StateSpec> user_state_specs(const UserField& field, const Shape& shape, const Value& state_dtype);

}  // namespace schuss::detail
