#include <algorithm>
#include <cmath>
#include <numeric>

#include "matrix/rule.h"

namespace schuss::matrix {
namespace {

using rules::bias_correction;
using rules::Bound;
using enum LinearAlgebra::Operation;

constexpr const char* kFactors[] = {"GG0", "GG1", "GG2", "GG3", "GG4", "GG5"};
constexpr const char* kBases[] = {"Q0", "Q1", "Q2", "Q3", "Q4", "Q5"};

/// SOAP (Vyas et al., arXiv:2409.11321): Adam in the eigenbasis Q of Shampoo's factors.
///
///   change = Q Adam(Q' g), with a Q along each dimension        then L <- b L + (1 - b) G G'
///   at each refresh, Q <- qr(L Q), with its columns sorted by diag(Q' L Q) first
///
/// The first call only finds Q. Both moments are kept in the basis. At a refresh the first is rotated into
/// the new one, and the second only sorted.
class Soap final : public Rule {
 public:
  explicit Soap(OptionReader& option) : Rule(option, true, kSoapMoments) {
    sweeps.decay = rules::MatrixOptions::kAfterUpdate;
    idle_first_call = true;
    double eps = 1e-8;
    double betas[2] = {0.95, 0.95};
    option.pair("betas", betas, Bound::kBelowOne);
    sweeps.inner_momentum = betas[0];
    sweeps.inner_beta2 = betas[1];
    option.number("shampoo_beta", factor_beta_, Bound::kAny);
    if (factor_beta_ >= 1)
      throw Error("'shampoo_beta' must be below 1. Set it to -1 to use the second of 'betas'.");
    option.number("eps", eps, Bound::kNonNegative);
    option.count("precondition_frequency", frequency_, {.low = 1});
    option.count("max_precond_dim", longest_, {.low = 0, .high = 0x1p20});
    option.flag("merge_dims", merges_);
    option.flag("precondition_1d", rotates_vectors_);
    option.flag("normalize_grads", normalises_);
    option.flag("correct_bias", corrects_bias_);
    inner = {{"rule", "adam"},
             {"lr", 1},
             {"betas", List{betas[0], betas[1]}},
             {"eps", eps},
             {"bias_correction", false}};
  }

 private:
  /// The shape in which a tensor is rotated, and the dimensions that have a basis.
  struct Frame {
    Shape shape;
    std::vector<std::size_t> rotated;
  };

  [[nodiscard]] Frame frame_of(const Shape& tensor) const {
    Frame frame = {merges_ ? merged(tensor, longest_) : tensor};
    for (std::size_t i = 0; i < frame.shape.size(); ++i) {
      if (frame.shape[i] <= longest_ && (tensor.size() > 1 || rotates_vectors_)) frame.rotated.push_back(i);
    }
    return frame;
  }

  [[nodiscard]] std::vector<StateSpec> state(const Shape& tensor) const override {
    std::vector<StateSpec> specs = {floats("exp_avg", tensor), floats("exp_avg_sq", tensor)};
    const Frame frame = frame_of(tensor);
    for (const std::size_t i : frame.rotated) {
      for (const char* name : {kFactors[i], kBases[i]})
        specs.push_back(floats(name, {frame.shape[i], frame.shape[i]}));
    }
    return specs;
  }

  [[nodiscard]] double work(const Shape& tensor) const override {
    const Frame frame = frame_of(tensor);
    auto total = double(tensor.elements());
    for (const std::size_t i : frame.rotated) {
      const auto side = double(frame.shape[i]);
      total += 5 * side * (double(tensor.elements()) + 2 * side * side / double(frequency_));
    }
    return total;
  }

  [[nodiscard]] WorkingMemory memory(const MatrixContext& /*context*/, const Shape& tensor) const override {
    const Frame frame = frame_of(tensor);
    i64 side = 0;
    for (const std::size_t i : frame.rotated) side = greater<i64>(side, frame.shape[i]);
    const i64 first_call = 2 * tensor.elements() + MatrixContext::spectrum_memory(side);
    return {.update = greater(first_call, 5 * tensor.elements() + 2 * side * (side + 1)),
            .host = MatrixContext::solver_memory(side)};
  }

  static View rotated(MatrixContext& context, const MatrixStep& step, const Frame& frame, View x, bool back) {
    for (const std::size_t i : frame.rotated) {
      const View& basis = step.state[kBases[i]];
      x = context.along(x, i, back ? basis : basis.t());
    }
    return x;
  }

  static bool find_basis(MatrixContext& context, const View& basis, const View& factor) {
    const std::optional<MatrixContext::Spectrum> spectrum = context.spectrum(factor);
    spectrum ? context.copy(basis, spectrum->vectors) : context.make_identity(basis);
    return spectrum.has_value();
  }

  static bool refresh_basis(MatrixContext& context, const View& basis, const View& factor, const View& second,
                            std::size_t dimension) {
    const i64 side = basis.rows();
    const View image = context.product(factor, basis);
    const View next = context.make(basis.shape);
    context.algebra().apply(multiply, next, image, basis);
    const std::vector<double> values =
        context.download(context.product(context.upload(std::vector<double>(side, 1), {1, side}), next));
    if (!std::ranges::all_of(values, is_finite)) return false;
    std::vector<std::int64_t> order(side);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::int64_t i) { return values[i]; });

    context.algebra().select(next, image, 1, order);
    context.algebra().qr(image, next);
    if (!std::isfinite(context.size(image))) return false;
    context.copy(basis, image);
    context.algebra().select(second, context.copy_of(second), dimension, order);
    return true;
  }

  void update(MatrixContext& context, MatrixStep& step) const override {
    const Frame frame = frame_of(step.x.shape);
    const View grad = context.dense(step.x).as(frame.shape);
    const View first = step.state["exp_avg"].as(frame.shape);
    const View second = step.state["exp_avg_sq"].as(frame.shape);
    const double factor_beta = factor_beta_ < 0 ? step.beta2 : factor_beta_;
    for (const std::size_t i : frame.rotated) {
      const View& factor = step.state[kFactors[i]];
      context.add_gram(factor, factor_beta, grad, i, 1 - factor_beta);
      if (step.count == 0) step.failed |= !find_basis(context, step.state[kBases[i]], factor);
    }
    if (step.count == 0) return context.algebra().fill(step.x, 0);

    const Options adam = inner_with(step.momentum, step.beta2);
    const View change = rotated(context, step, frame,
                                context.pointwise({adam}, rotated(context, step, frame, grad, false),
                                                  {{{"exp_avg", first}, {"exp_avg_sq", second}}}, step.count),
                                true);
    if (normalises_) {
      const View rms = context.norm(change);
      context.apply(rms, divide, std::sqrt(double(change.shape.elements())));
      context.apply(rms, add, 1e-30);
      context.apply(change, divide, rms);
    }
    const double correction =
        std::sqrt(bias_correction(step.beta2, step.count)) / bias_correction(step.momentum, step.count);
    context.algebra().mix(step.x, 0, change.as(step.x.shape), corrects_bias_ ? correction : 1);

    if (step.count % frequency_ != 0 || frame.rotated.empty()) return;
    const View unrotated = rotated(context, step, frame, first, true);
    for (const std::size_t i : frame.rotated) {
      step.failed |= !refresh_basis(context, step.state[kBases[i]], step.state[kFactors[i]], second, i);
    }
    context.copy(first, rotated(context, step, frame, unrotated, false));
  }

  double factor_beta_ = -1;
  i64 frequency_ = 10, longest_ = 10'000;
  bool merges_ = false, rotates_vectors_ = false, normalises_ = false, corrects_bias_ = true;
};

}  // namespace

std::shared_ptr<const Rule> make_soap(OptionReader& option) { return std::make_shared<Soap>(option); }

}  // namespace schuss::matrix
