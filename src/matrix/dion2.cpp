#include <cmath>

#include "matrix/orthogonalise.h"
#include "matrix/rate_factor.h"
#include "matrix/rule.h"

namespace schuss::matrix {
namespace {

using rules::Bound;

/// Dion2 (arXiv:2512.16928): Muon's iteration on a share of the momentum's rows, or of its columns if it is
/// taller than wide. The others keep accumulating until they are chosen.
///
///   M <- M + g        K = the ceil(fraction rows) rows of M with the largest L1 norm
///   change[K] = -k orth(M[K]), and 0 elsewhere        M[K] <- ef_decay M[K]
class Dion2 final : public Rule {
 public:
  explicit Dion2(OptionReader& option) : Rule(option, false, kDionMoments), orth_(option, "polar_express") {
    option.number("fraction", fraction_, Range{.low = 0, .high = 1, .open_low = true});
    sweeps.inner_momentum = 0.95;
    option.number("ef_decay", sweeps.inner_momentum, Bound::kUpToOne);
    option.number("epsilon", eps_, Bound::kNonNegative);
    rate_factor_ = {option, "adjust_lr", RateFactor::kSpectralNorm, RateFactor::kNone};
  }

 private:
  [[nodiscard]] Shape chosen_shape(const Shape& matrix) const {
    const auto count = i64(std::ceil(fraction_ * double(lesser(matrix[0], matrix[1]))));
    return {count, greater(matrix[0], matrix[1])};
  }

  [[nodiscard]] std::vector<StateSpec> state(const Shape& matrix) const override {
    return {floats("momentum", matrix)};
  }
  [[nodiscard]] double work(const Shape& matrix) const override { return orth_.work(chosen_shape(matrix)); }
  [[nodiscard]] WorkingMemory memory(const MatrixContext& context, const Shape& matrix) const override {
    const Shape chosen = chosen_shape(matrix);
    return {.update = chosen.elements() + 2 * chosen[0] + orth_.memory(context, chosen),
            .host = chosen.elements() + 8 * lesser(matrix[0], matrix[1])};
  }

  void update(MatrixContext& context, MatrixStep& step) const override {
    LinearAlgebra& algebra = context.algebra();
    algebra.mix(step.state["momentum"], 1, step.x, 1);
    const bool tall = step.x.rows() > step.x.columns();
    const View momentum = tall ? step.state["momentum"].t() : step.state["momentum"];
    const View x = tall ? step.x.t() : step.x;

    const View chosen = context.make(chosen_shape(x.shape));
    const View positions = context.make({chosen.rows()}, DType::float64);
    algebra.take_largest_rows(chosen, positions, momentum);
    const View decayed = x.range(0, 0, chosen.rows());  // The gradient is in the momentum by now.
    algebra.mix(decayed, 0, chosen, step.momentum);
    algebra.put_rows(momentum, positions, decayed);

    const MatrixStack alone = {chosen.as(stacked(1, stacked(1, chosen.shape)))};
    const double factor = -rate_factor_.of(step.x.rows(), step.x.columns());
    orth_.run(context, {&alone, 1}, {&factor, 1}, eps_);
    algebra.fill(x, 0);
    algebra.put_rows(x, positions, chosen);
  }

  Orthogonaliser orth_;
  double fraction_ = 0.25, eps_ = 1e-8;
  RateFactor rate_factor_;
};

}  // namespace

std::shared_ptr<const Rule> make_dion2(OptionReader& option) { return std::make_shared<Dion2>(option); }

}  // namespace schuss::matrix
