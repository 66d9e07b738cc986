#include <cmath>

#include "matrix/orthogonalise.h"
#include "matrix/rule.h"

namespace schuss::matrix {
namespace {

using rules::Bound;
using enum LinearAlgebra::Operation;

/// How the rate depends on a matrix's outputs m and inputs n. Dion has other names for two of them.
enum Adjustment : u8 { kOriginal, kMatchRmsAdamW, kSpectral, kNone, kRmsNorm, kSpectralNorm };

Adjustment read_adjustment(OptionReader& option, std::string_view key, Adjustment otherwise,
                           Adjustment if_none) {
  constexpr std::string_view kNames[] = {"original", "match_rms_adamw", "spectral_unclamped",
                                         "none",     "rms_norm",        "spectral_norm"};
  const bool is_stated = option.find(key) != nullptr;
  Adjustment adjustment = is_stated ? if_none : otherwise;
  option.custom(
      key,
      [&](const Value& value) {
        adjustment = Adjustment(read_choice(key, value, kNames));
        return Value(std::string(kNames[adjustment]));
      },
      adjustment == if_none ? Value() : Value(std::string(kNames[adjustment])));
  return adjustment;
}

double rate_factor(Adjustment adjustment, const View& matrix) {
  const auto m = double(matrix.rows());
  const auto n = double(matrix.columns());
  switch (adjustment) {
    case kOriginal:
      return std::sqrt(greater(1.0, m / n));
    case kMatchRmsAdamW:
    case kRmsNorm:
      return 0.2 * std::sqrt(greater(m, n));
    case kSpectral:
    case kSpectralNorm:
      return std::sqrt(m / n);
    default:
      return 1;
  }
}

/// Muon (Jordan et al., 2024), as torch.optim.Muon has it.
///
///   change = -k orth(d)        d is the momentum, and k depends on the shape
class Muon final : public Rule {
 public:
  explicit Muon(OptionReader& option) : Rule(option, false), orth_(option, List{3.4445, -4.775, 2.0315}) {
    sweeps = {.momentum = 0.95, .nesterov = true};
    needs_count = false;
    option.number("momentum", sweeps.momentum, Bound::kNonNegative);
    option.flag("nesterov", sweeps.nesterov);
    option.flag("momentum_sum", sweeps.momentum_sum);
    option.number("eps", eps_, Bound::kNonNegative);
    adjustment_ = read_adjustment(option, "adjust_lr_fn", kOriginal, kOriginal);
  }

  void update_batch(MatrixContext& context, std::span<const MatrixStack> parts) const override {
    std::vector<double> factors;
    for (const MatrixStack& part : parts) factors.push_back(-rate_factor(adjustment_, part));
    orth_.run(context, parts, factors, eps_);
  }

 private:
  [[nodiscard]] double work(const Shape& matrix) const override { return orth_.work(matrix); }
  [[nodiscard]] WorkingMemory memory(const MatrixContext& context, const Shape& matrix) const override {
    return {.batch = orth_.memory(context, matrix)};
  }

  Orthogonaliser orth_;
  double eps_ = 1e-7;
  Adjustment adjustment_;
};

/// NorMuon (Li et al., arXiv:2510.05491), as Dion's package has it.
///
///   O = orth(d)        v <- b v + (1 - b) rowmean(O^2)        N = O / (sqrt(v) + 1e-8)
///   change = -k N |O| / max(|N|, 1e-8)
class NorMuon final : public Rule {
 public:
  explicit NorMuon(OptionReader& option) : Rule(option, false), orth_(option, "you") {
    sweeps = {.momentum = 0.95, .momentum_sum = true};
    needs_count = false;
    option.number("mu", sweeps.momentum, Bound::kNonNegative);
    option.number("muon_beta2", beta_, Bound::kBelowOne);
    option.flag("nesterov", sweeps.nesterov);
    option.number("epsilon", eps_, Bound::kNonNegative);
    adjustment_ = read_adjustment(option, "adjust_lr", kRmsNorm, kNone);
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
    const View& variance = step.state["variance_neuron"];
    const View size = context.norm(x);
    const View rows = context.norm(x, 1, true);
    context.apply(rows, power, 2.0);
    const View previous = context.copy_of(variance);
    context.algebra().mix(variance, beta_, rows, (1 - beta_) / double(x.columns()));
    step.undo_if_invalid(variance, previous, {});
    context.algebra().apply(power, rows, variance, 0.5);
    context.apply(rows, add, 1e-8);
    context.apply(x, divide, rows);

    const View new_size = context.norm(x);
    context.apply(new_size, maximum, 1e-8);
    context.apply(size, divide, new_size);
    context.apply(size, multiply, -rate_factor(adjustment_, x));
    context.apply(x, multiply, size);
  }

  Orthogonaliser orth_;
  double beta_ = 0.95, eps_ = 1e-8;
  Adjustment adjustment_;
};

}  // namespace

std::shared_ptr<const Rule> make_muon(OptionReader& option) { return std::make_shared<Muon>(option); }
std::shared_ptr<const Rule> make_normuon(OptionReader& option) { return std::make_shared<NorMuon>(option); }

}  // namespace schuss::matrix
