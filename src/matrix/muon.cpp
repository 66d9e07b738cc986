#include <cmath>

#include "matrix/orthogonalise.h"
#include "matrix/rate_factor.h"
#include "matrix/rule.h"

namespace schuss::matrix {
namespace {

using rules::Bound;
using enum LinearAlgebra::Operation;

/// x <- x size / max(|x|, least)
void rescale(MatrixContext& context, const View& x, const View& size, double least, double factor) {
  const View old_size = context.norm(x);
  context.apply(old_size, maximum, least);
  context.apply(size, divide, old_size);
  context.apply(size, multiply, factor);
  context.apply(x, multiply, size);
}

/// NorMuon's rate for each neuron, a row of X.
///
///   v <- beta v + (1 - beta) rowmean(X^2)        N = X / (sqrt(max(v, least_variance)) + eps)
///   X <- factor N |X| / max(|N|, least_norm)
struct NeuronRates {
  double least_variance, eps, least_norm;

  void run(MatrixContext& context, const MatrixStep& step, const View& x, const View& variance,
           double factor) const {
    const View size = context.norm(x);
    const View rows = context.norm(x, 1, true);
    context.apply(rows, power, 2.0);
    const View previous = context.copy_of(variance);
    if (step.beta2_on_device) {
      context.apply(variance, multiply, step.beta2_on_device->range(0, 0, 1));
      context.apply(rows, multiply, step.beta2_on_device->range(0, 1, 1));
      context.algebra().mix(variance, 1, rows, 1 / double(x.columns()));
    } else {
      context.algebra().mix(variance, step.beta2, rows, (1 - step.beta2) / double(x.columns()));
    }
    step.undo_if_invalid(variance, previous, {});
    context.algebra().apply(power, rows, variance, 0.5);
    if (least_variance > 0) context.apply(rows, maximum, std::sqrt(least_variance));
    if (eps > 0) context.apply(rows, add, eps);
    context.apply(x, divide, rows);
    rescale(context, x, size, least_norm, factor);
  }
};

/// Muon (Jordan et al., 2024), as torch.optim.Muon has it.
///
///   X = orth(d)        change = -k X        d is the momentum, and k depends on the shape
///
/// nanochat adds three stages, in this order:
///
/// - row_equilibrate (arXiv:2603.28254), before orth:  each row of d <- row |d| / sqrt(m) / max(|row|, 1e-6)
/// - renormalize (arXiv:2602.21545):  X <- X sqrt(min(m, n)) / max(|X|, 1e-6)
/// - beta2:  NeuronRates on X, or on X' if the neurons are its columns
class Muon final : public Rule {
 public:
  explicit Muon(OptionReader& option) : Rule(option, false), orth_(option, List{3.4445, -4.775, 2.0315}) {
    sweeps = {.momentum = 0.95, .nesterov = true};
    needs_count = false;
    option.number("momentum", sweeps.momentum, Bound::kNonNegative);
    option.flag("nesterov", sweeps.nesterov);
    option.flag("momentum_sum", sweeps.momentum_sum);
    option.number("eps", eps_, Bound::kNonNegative);
    rate_factor_ = {option, "adjust_lr_fn", RateFactor::kOriginal, RateFactor::kOriginal};
    option.flag("adjust_weight_decay", adjusts_decay_);
    option.flag("row_equilibrate", equilibrates_);
    option.flag("renormalize", renormalises_);
    option.optional("beta2", sweeps.inner_beta2, Bound::kBelowOne);
    constexpr std::string_view kAxes[] = {"longer", "rows"};
    option.choice("neuron_axis", axis_, kAxes);
    if (axis_ != kLonger && !has_variance())
      throw Error("'neuron_axis' is the axis of a variance that Muon keeps only with 'beta2'. Set 'beta2'.");
  }

  void update_batch(MatrixContext& context, std::span<const MatrixStack> parts) const override {
    std::vector<double> factors;
    for (const MatrixStack& part : parts) {
      if (equilibrates_) equilibrate_rows(context, part);
      factors.push_back(renormalises_ || has_variance() ? 1 : -rate_factor_.of(part.rows(), part.columns()));
    }
    orth_.run(context, parts, factors, eps_);
  }

 private:
  enum Axis : u8 { kLonger, kRows };

  [[nodiscard]] bool has_variance() const { return sweeps.inner_beta2 != kUnset; }
  [[nodiscard]] bool by_rows(const Shape& matrix) const { return axis_ == kRows || matrix[0] >= matrix[1]; }

  [[nodiscard]] std::vector<StateSpec> state(const Shape& matrix) const override {
    if (!has_variance()) return {};
    return {floats("second_momentum_buffer", by_rows(matrix) ? Shape{matrix[0], 1} : Shape{1, matrix[1]})};
  }
  [[nodiscard]] double work(const Shape& matrix) const override { return orth_.work(matrix); }
  [[nodiscard]] WorkingMemory memory(const MatrixContext& context, const Shape& matrix) const override {
    return {.batch = greater<i64>(orth_.memory(context, matrix), equilibrates_ ? 2 * matrix[0] + 1 : 0),
            .update = has_variance() ? 2 * greater(matrix[0], matrix[1]) : 0};
  }

  [[nodiscard]] double decay_factor(const Shape& matrix) const override {
    return adjusts_decay_ ? rate_factor_.of(matrix[0], matrix[1]) : 1;
  }

  static void equilibrate_rows(MatrixContext& context, const MatrixStack& part) {
    const View rows = context.norm(part, 3);
    const View target = context.norm(rows, 2);
    context.apply(target, divide, std::sqrt(double(part.rows())));
    context.apply(rows, maximum, 1e-6);
    const View factors = context.make(rows.shape);
    context.algebra().apply(divide, factors, target, rows);
    context.apply(part, multiply, factors);
  }

  void update(MatrixContext& context, MatrixStep& step) const override {
    const View& x = step.x;
    const double factor = -rate_factor_.of(x.rows(), x.columns());
    if (renormalises_) {
      const View size = context.make({1, 1});
      context.algebra().fill(size, std::sqrt(double(lesser(x.rows(), x.columns()))));
      rescale(context, x, size, 1e-6, has_variance() ? 1 : factor);
    }
    if (!has_variance()) return;
    const View neurons = by_rows(x.shape) ? x : x.t();
    neurons_.run(context, step, neurons, step.state["second_momentum_buffer"].as({neurons.rows(), 1}),
                 factor);
  }

  Orthogonaliser orth_;
  double eps_ = 1e-7;
  RateFactor rate_factor_;
  bool adjusts_decay_ = false, equilibrates_ = false, renormalises_ = false;
  NeuronRates neurons_ = {.least_variance = 1e-10, .eps = 0, .least_norm = 1e-10};
  Axis axis_ = kLonger;
};

/// NorMuon (Li et al., arXiv:2510.05491), as Dion's package has it.
///
///   change = -k NeuronRates(orth(d))
class NorMuon final : public Rule {
 public:
  explicit NorMuon(OptionReader& option) : Rule(option, false), orth_(option, "you") {
    sweeps = {.momentum = 0.95, .momentum_sum = true, .inner_beta2 = 0.95};
    needs_count = false;
    option.number("mu", sweeps.momentum, Bound::kNonNegative);
    option.number("muon_beta2", sweeps.inner_beta2, Bound::kBelowOne);
    option.flag("nesterov", sweeps.nesterov);
    option.number("epsilon", eps_, Bound::kNonNegative);
    rate_factor_ = {option, "adjust_lr", RateFactor::kRmsNorm, RateFactor::kNone};
  }

  void update_batch(MatrixContext& context, std::span<const MatrixStack> parts) const override {
    orth_.run(context, parts, std::vector<double>(parts.size(), 1), eps_);
  }

 private:
  [[nodiscard]] std::vector<StateSpec> state(const Shape& matrix) const override {
    return {floats("variance_neuron", {matrix[0], 1})};
  }
  [[nodiscard]] double work(const Shape& matrix) const override { return orth_.work(matrix); }
  [[nodiscard]] WorkingMemory memory(const MatrixContext& context, const Shape& matrix) const override {
    return {.batch = orth_.memory(context, matrix), .update = 2 * matrix[0]};
  }

  void update(MatrixContext& context, MatrixStep& step) const override {
    const View& x = step.x;
    neurons_.run(context, step, x, step.state["variance_neuron"], -rate_factor_.of(x.rows(), x.columns()));
  }

  Orthogonaliser orth_;
  double eps_ = 1e-8;
  RateFactor rate_factor_;
  NeuronRates neurons_ = {.least_variance = 0, .eps = 1e-8, .least_norm = 1e-8};
};

}  // namespace

std::shared_ptr<const Rule> make_muon(OptionReader& option) { return std::make_shared<Muon>(option); }
std::shared_ptr<const Rule> make_normuon(OptionReader& option) { return std::make_shared<NorMuon>(option); }

}  // namespace schuss::matrix
