#include <cmath>

#include "matrix/rule.h"
#include "options/fields.h"

namespace schuss::matrix {
namespace {

using rules::bias_correction;
using rules::Bound;
using enum LinearAlgebra::Operation;

/// Shampoo (Gupta et al., arXiv:1802.09568), as Distributed Shampoo (Shi et al., arXiv:2309.06497) has it.
/// Small dimensions are merged, and large ones cut into blocks. For each dimension of a block with k of them:
///
///   L <- b2 L + (1 - b2) G G'        P = (L / c2 + epsilon)^(-1 / 2k), at each refresh        c = 1 - b^t
///   S = m / c1, with each P applied        m is the gradient's average
///
/// With grafting, S is scaled to the size that Adam's direction has in the block, and that direction stands
/// in for it until the first refresh. The factors of all blocks lie one after the other in one state tensor.
class Shampoo final : public Rule {
 public:
  explicit Shampoo(OptionReader& option) : Rule(option, true, kShampooMoments) {
    double betas[2] = {0.9, 1};
    option.pair("betas", betas, Bound::kUpToOne);
    sweeps.inner_momentum = betas[0];
    sweeps.inner_beta2 = betas[1];
    if (betas[0] == 1) throw Error("the first of 'betas' is 1, which would ignore every gradient. Lower it.");
    option.number("epsilon", epsilon_, Bound::kPositive);
    option.count("max_preconditioner_dim", block_, {.low = 1, .high = 0x1p20});
    option.count("precondition_frequency", frequency_, {.low = 1});
    option.count("start_preconditioning_step", start_, {.low = -1});
    if (start_ == -1) start_ = frequency_;
    if (start_ < frequency_) {
      throw Error(
          "'start_preconditioning_step' is below 'precondition_frequency'. Raise it, or set it to -1.");
    }
    bool decoupled = true;
    option.flag("use_decoupled_weight_decay", decoupled);
    if (!decoupled) sweeps.decay = rules::MatrixOptions::kCoupled;
    option.flag("use_bias_correction", corrects_bias_);
    option.flag("use_merge_dims", merges_);
    constexpr std::string_view kGrafting = "grafting_config";
    const Value otherwise = option.find(kGrafting) == nullptr ? read_grafting(Dict()) : Value();
    option.custom(
        kGrafting, [&](const Value& value) { return read_grafting(value); }, otherwise);
  }

 private:
  Value read_grafting(const Value& value) {
    Fields fields("grafting_config", value);
    fields.allow_only({"beta2", "epsilon"});
    const double beta = fields.number("beta2", {.low = 0, .high = 1, .open_high = true}).value_or(0.999);
    const double eps = fields.number("epsilon", {.low = 0, .open_low = true}).value_or(1e-8);
    inner = {{"rule", "adam"}, {"lr", 1}, {"betas", List{sweeps.inner_momentum, beta}}, {"eps", eps}};
    return Dict{{"beta2", beta}, {"epsilon", eps}};
  }

  [[nodiscard]] Shape merged_shape(const Shape& shape) const {
    return merges_ ? merged(shape, block_) : shape;
  }

  /// The sum over all factors of their side to this power.
  [[nodiscard]] double over_factors(const Shape& tensor, int exponent) const {
    const Shape shape = merged_shape(tensor);
    double blocks = 1;
    for (const i64 extent : shape) blocks *= double(ceil_div(extent, block_));
    double sum = 0;
    for (const i64 extent : shape) {
      const i64 full = extent / block_;
      const double along = double(full) * std::pow(block_, exponent) + std::pow(extent % block_, exponent);
      sum += along * blocks / double(ceil_div(extent, block_));
    }
    return sum;
  }

  [[nodiscard]] std::vector<StateSpec> state(const Shape& tensor) const override {
    const Shape factors = {std::llround(over_factors(tensor, 2))};
    std::vector<StateSpec> specs = {floats("filtered_grad", tensor), floats("factor_matrices", factors),
                                    floats("inv_factor_matrices", factors)};
    if (!inner.empty()) specs.push_back(floats("adagrad", tensor));
    return specs;
  }

  [[nodiscard]] double work(const Shape& tensor) const override {
    double sides = 0;
    for (const i64 extent : merged_shape(tensor)) sides += double(lesser(extent, block_));
    return 3 * double(tensor.elements()) * sides + 30 * over_factors(tensor, 3) / double(frequency_);
  }

  [[nodiscard]] WorkingMemory memory(const MatrixContext& /*context*/, const Shape& tensor) const override {
    i64 block = 1;
    i64 side = 1;
    for (const i64 extent : merged_shape(tensor)) {
      block *= lesser(extent, block_);
      side = greater(side, lesser(extent, block_));
    }
    return {.update = 2 * tensor.elements() + 3 * block + MatrixContext::spectrum_memory(side),
            .host = MatrixContext::solver_memory(side)};
  }

  /// The same block of each of these.
  struct Block {
    View grad, average, change;
  };

  void cut(const Block& rest, std::size_t dimension, std::vector<Block>& blocks) const {
    if (dimension == rest.grad.dimensions()) return blocks.push_back(rest);
    const i64 extent = rest.grad.shape[dimension];
    for (i64 start = 0; start < extent; start += block_) {
      const auto piece = [&](const View& x) {
        return x.range(dimension, start, lesser(block_, extent - start));
      };
      cut({piece(rest.grad), piece(rest.average), piece(rest.change)}, dimension + 1, blocks);
    }
  }

  bool refresh(MatrixContext& context, const View& root, const View& factor, std::size_t order,
               const MatrixStep& step) const {
    std::optional<MatrixContext::Spectrum> spectrum = context.spectrum(factor);
    if (!spectrum) {
      if (step.count == start_) context.make_identity(root);
      return false;
    }
    const double correction = corrects_bias_ && step.beta2 < 1 ? bias_correction(step.beta2, step.count) : 1;
    const double least = lesser(spectrum->values.back(), 0.0);
    // Half of the power goes to each side.
    for (double& e : spectrum->values)
      e = std::pow((e - least) / correction + epsilon_, -0.25 / double(order));
    const View& half = spectrum->vectors;
    context.apply(half, multiply, context.upload(spectrum->values, {1, half.columns()}));
    context.multiply_symmetric(root, 0, half, half.t(), 1);
    return true;
  }

  void update(MatrixContext& context, MatrixStep& step) const override {
    const i64 count = step.count;
    const View grad = context.dense(step.x);
    const View& average = step.state["filtered_grad"];
    const double c1 = bias_correction(step.momentum, count);
    View change;
    if (inner.empty()) {
      context.algebra().mix(average, step.momentum, grad, 1 - step.momentum);
      change = context.make(grad.shape);
      context.algebra().fill(change, 0);
    } else {
      change = context.pointwise({inner_with(step.momentum, kUnset)}, grad,
                                 {{{"exp_avg", average}, {"exp_avg_sq", step.state["adagrad"]}}}, count);
      if (!corrects_bias_) context.apply(change, multiply, c1);
    }

    const Shape shape = merged_shape(grad.shape);
    std::vector<Block> blocks;
    cut({grad.as(shape), average.as(shape), change.as(shape)}, 0, blocks);
    const bool preconditions = count >= start_;
    const bool refreshes = preconditions && (count == start_ || count % frequency_ == 0);
    i64 position = 0;
    for (const Block& block : blocks) {
      const View g = context.dense(block.grad);
      View s = preconditions ? context.dense(block.average) : View();
      for (std::size_t i = 0; i < shape.size(); ++i) {
        const Shape square = {g.shape[i], g.shape[i]};
        const View factor = step.state["factor_matrices"].as(square, position);
        const View root = step.state["inv_factor_matrices"].as(square, position);
        position += square.elements();
        context.add_gram(factor, step.beta2, g, i, step.beta2 == 1 ? 1 : 1 - step.beta2);
        if (refreshes) step.failed |= !refresh(context, root, factor, shape.size(), step);
        if (preconditions) s = context.along(s, i, root);
      }
      if (!preconditions) continue;
      context.apply(s, multiply, corrects_bias_ ? -1 / c1 : -1);
      if (!inner.empty()) {
        const View ratio = context.norm(block.change);
        const View size = context.norm(s);
        context.apply(size, add, 1e-16);
        context.apply(ratio, divide, size);
        context.apply(s, multiply, ratio);
      }
      context.copy(block.change, s);
    }
    context.copy(step.x, change);
  }

  double epsilon_ = 1e-12;
  i64 block_ = 1024, frequency_ = 1, start_ = -1;
  bool corrects_bias_ = true, merges_ = true;
};

}  // namespace

std::shared_ptr<const Rule> make_shampoo(OptionReader& option) { return std::make_shared<Shampoo>(option); }

}  // namespace schuss::matrix
