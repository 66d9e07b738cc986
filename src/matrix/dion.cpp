#include <cmath>
#include <random>

#include "matrix/rule.h"

namespace schuss::matrix {
namespace {

using rules::Bound;
using enum LinearAlgebra::Operation;

/// Dion (Ahn et al., arXiv:2504.05295): one step of a power iteration, with error feedback. B is the
/// momentum, transposed if it is wider than tall.
///
///   B <- B + g        P = qr(B Q)        R = B' P        B <- B - (1 - mu) P R'
///   Q <- R, with each column divided by its norm + epsilon        change = -sqrt(m / n) P Q'
class Dion final : public Rule {
 public:
  explicit Dion(OptionReader& option) : Rule(option, false, kDionMoments) {
    sweeps.inner_momentum = 0.95;
    option.number("mu", sweeps.inner_momentum, Bound::kUpToOne);
    option.number("epsilon", epsilon_, Bound::kPositive);
    option.number("rank_fraction", rank_fraction_, Bound::kPositive);
    option.count("rank_multiple_of", rank_multiple_, {.low = 1, .high = 0x1p31});
    if (rank_fraction_ > 1) throw Error("'rank_fraction' is a share of the full rank. Set it to 1 or less.");
  }

 private:
  [[nodiscard]] i64 rank(const Shape& matrix) const {
    const i64 side = lesser(matrix[0], matrix[1]);
    const auto multiples = i64(std::ceil(rank_fraction_ * double(side) / double(rank_multiple_)));
    return lesser(side, rank_multiple_ * greater<i64>(1, multiples));
  }

  [[nodiscard]] std::vector<StateSpec> state(const Shape& matrix) const override {
    return {floats("momentum", matrix), floats("Q", {lesser(matrix[0], matrix[1]), rank(matrix)})};
  }

  [[nodiscard]] double work(const Shape& matrix) const override {
    return 12.0 * double(matrix.elements()) * double(rank(matrix));
  }

  [[nodiscard]] WorkingMemory memory(const MatrixContext& /*context*/, const Shape& matrix) const override {
    const i64 p_and_q = (matrix[0] + matrix[1]) * rank(matrix);
    return {.update = 2 * p_and_q, .host = 2 * p_and_q};
  }

  static void draw(MatrixContext& context, const View& q, i64 seed) {
    std::mt19937_64 generator(seed);
    std::normal_distribution<double> normal;
    std::vector<double> values(q.shape.elements());
    for (double& value : values) value = normal(generator);
    context.copy(q, context.upload(std::move(values), q.shape));
  }

  void update(MatrixContext& context, MatrixStep& step) const override {
    const View& x = step.x;
    const View& momentum = step.state["momentum"];
    const View& q = step.state["Q"];
    if (step.count == 1 && context.size(q) == 0) draw(context, q, step.seed);
    context.algebra().mix(momentum, 1, x, 1);
    // A momentum that is zero or not finite has no direction. Then P and R are zero, and Q is kept.
    const View norm = context.norm(momentum);
    const View previous = context.copy_of(q);

    const bool wide = x.rows() < x.columns();
    const View b = wide ? momentum.t() : momentum;
    const View p = context.make({b.rows(), q.columns()});
    context.algebra().qr(p, context.product(b, q));
    step.undo_if_invalid(p, {}, norm);
    const View r = context.product(b.t(), p);
    step.undo_if_invalid(r, {}, norm);
    context.algebra().multiply(b, 1, p, r.t(), step.momentum - 1);
    const View lengths = context.norm(r, 0, true);
    context.apply(lengths, add, epsilon_);
    context.algebra().apply(divide, q, r, lengths);
    step.undo_if_invalid(q, previous, norm);
    context.algebra().multiply(wide ? x.t() : x, 0, p, q.t(),
                               -std::sqrt(double(x.rows()) / double(x.columns())));
  }

  double epsilon_ = 1e-8, rank_fraction_ = 1;
  i64 rank_multiple_ = 1;
};

}  // namespace

std::shared_ptr<const Rule> make_dion(OptionReader& option) { return std::make_shared<Dion>(option); }

}  // namespace schuss::matrix
