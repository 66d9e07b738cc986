#include <algorithm>
#include <cmath>

#include "matrix/rule.h"

namespace schuss::matrix {
namespace {

using rules::Bound;

/// GaLore (Zhao et al., arXiv:2403.03507): a pointwise rule on a gradient that is projected to a low rank.
/// U and V are its leading singular vectors at the last refresh. One or both are used.
///
///   change = scale U rule(U' g V) V'
///
/// The moments are neither reset nor rotated at a refresh, so the vectors' signs matter: each has its largest
/// entry positive.
class GaLore : public Rule {
 protected:
  explicit GaLore(OptionReader& option) : Rule(option, false) {
    option.custom("rank", [&](const Value& value) {
      return Value(rank_ = read_count("rank", value, {.low = 1, .high = 0x1p40}));
    });
    option.count("update_proj_gap", gap_, {.low = 1});
    option.number("scale", scale_, Bound::kNonNegative);
    constexpr std::string_view kSides[] = {"std", "reverse_std", "left", "right", "full"};
    option.choice("proj_type", sides_, kSides);
  }

  /// `rule` runs on the projected gradient. A group without a rank runs it, with `unprojected`, on its own.
  void run_over(const OptionReader& option, Options rule, const Options& unprojected) {
    inner = rule;
    inner["lr"] = 1;
    if (const Value* format = option.find("state_dtype")) inner["state_dtype"] = *format;
    rule.update(unprojected);
    if (rank_ == 0) only_pointwise = rule;
  }

 private:
  enum Sides : u8 { kShorter, kLonger, kLeft, kRight, kBoth };

  [[nodiscard]] Sides sides_of(const Shape& matrix) const {
    if (sides_ >= kLeft) return sides_;
    return (matrix[0] >= matrix[1]) == (sides_ == kShorter) ? kRight : kLeft;
  }
  [[nodiscard]] i64 rank_of(const Shape& matrix) const {
    return lesser<i64>(rank_, lesser(matrix[0], matrix[1]));
  }

  [[nodiscard]] Shape inner_shape(const Shape& matrix) const override {
    const Sides sides = sides_of(matrix);
    return {sides == kRight ? matrix[0] : rank_of(matrix), sides == kLeft ? matrix[1] : rank_of(matrix)};
  }

  [[nodiscard]] std::vector<StateSpec> state(const Shape& matrix) const override {
    const Sides sides = sides_of(matrix);
    const i64 rank = rank_of(matrix);
    std::vector<StateSpec> specs = state_specs(inner, DType::float32, inner_shape(matrix));
    std::erase_if(specs, [](const StateSpec& spec) { return spec.extent == StateSpec::scalar; });
    if (sides != kRight) specs.push_back(floats("projector_left", {matrix[0], rank}));
    if (sides != kLeft) specs.push_back(floats("projector_right", {rank, matrix[1]}));
    return specs;
  }

  [[nodiscard]] double work(const Shape& matrix) const override {
    return 4.0 * double(matrix.elements()) * double(rank_of(matrix) + 16);
  }

  [[nodiscard]] WorkingMemory memory(const MatrixContext& /*context*/, const Shape& matrix) const override {
    const i64 side = lesser(matrix[0], matrix[1]);
    const i64 projected = greater(matrix[0], matrix[1]) * rank_of(matrix);
    return {.update = matrix.elements() + side * side + MatrixContext::spectrum_memory(side) + projected,
            .host = greater(MatrixContext::solver_memory(side), 3 * projected)};
  }

  static void fix_signs(MatrixContext& context, const View& vectors) {
    const i64 length = vectors.rows();
    const std::vector<double> entries = context.download(vectors.t());
    std::vector<double> signs;
    for (auto vector = entries.begin(); vector != entries.end(); vector += length) {
      const double largest =
          *std::ranges::max_element(vector, vector + length, {}, [](double x) { return std::abs(x); });
      signs.push_back(largest < 0 ? -1 : 1);
    }
    context.apply(vectors, MatrixContext::Operation::multiply, context.upload(signs, {1, vectors.columns()}));
  }

  /// The shorter side's singular vectors are the eigenvectors of its Gram matrix, which costs a fraction of a
  /// singular value decomposition. Those of the longer side are their images.
  static void refresh(MatrixContext& context, MatrixStep& step, const std::optional<View>& u,
                      const std::optional<View>& v) {
    const bool tall = step.x.rows() >= step.x.columns();
    const double size = context.size(step.x);
    const i64 side = lesser(step.x.rows(), step.x.columns());
    const View g = context.make(tall ? step.x.shape : step.x.t().shape);
    std::optional<MatrixContext::Spectrum> spectrum;
    if (size != 0) {
      context.algebra().mix(g, 0, tall ? step.x : step.x.t(), 1 / size);
      const View gram = context.make({side, side});
      context.add_gram(gram, 0, g, 1, 1);
      spectrum = context.spectrum(gram);
      step.failed = !spectrum;
    }
    for (const bool is_longer : {false, true}) {
      const std::optional<View>& vectors = is_longer == tall ? u : v;
      if (!vectors) continue;
      if (!spectrum) {
        if (step.count == 1) context.make_identity(*vectors);
        continue;
      }
      const View leading = spectrum->vectors.range(1, 0, vectors->columns());
      is_longer ? context.algebra().qr(*vectors, context.product(g, leading))
                : context.copy(*vectors, leading);
      fix_signs(context, *vectors);
    }
  }

  void update(MatrixContext& context, MatrixStep& step) const override {
    const Sides sides = sides_of(step.x.shape);
    std::optional<View> u;
    std::optional<View> v;
    if (sides != kRight) u = step.state["projector_left"];
    if (sides != kLeft) v = step.state["projector_right"].t();
    if ((step.count - 1) % gap_ == 0) refresh(context, step, u, v);

    View small = u ? context.product(u->t(), step.x) : step.x;
    if (v) small = context.product(small, *v);
    Options options = inner_with(step.momentum, step.beta2);
    options["seed"] = step.seed;
    small = context.pointwise({options, step.rate}, small, step.state, step.count);
    if (u && v) small = context.product(*u, small);
    if (v) {
      context.algebra().multiply(step.x, 0, small, v->t(), scale_);
    } else if (u) {
      context.algebra().multiply(step.x, 0, *u, small, scale_);
    }
  }

  i64 rank_ = 0, gap_ = 200;
  double scale_ = 0.25;
  Sides sides_ = kShorter;
};

class GaLoreAdamW final : public GaLore {
 public:
  explicit GaLoreAdamW(OptionReader& option) : GaLore(option) {
    sweeps.decay = rules::MatrixOptions::kAfterUpdate;
    double betas[2] = {0.9, 0.999};
    double eps = 1e-6;
    bool corrects_bias = true;
    bool eps_first = true;
    option.pair("betas", betas, Bound::kBelowOne);
    sweeps.inner_momentum = betas[0];
    sweeps.inner_beta2 = betas[1];
    option.number("eps", eps, Bound::kNonNegative);
    option.flag("correct_bias", corrects_bias);
    option.flag("eps_before_correction", eps_first);
    run_over(option,
             {{"rule", "adam"},
              {"betas", List{betas[0], betas[1]}},
              {"eps", eps},
              {"bias_correction", corrects_bias},
              {"eps_before_correction", eps_first}},
             {{"decoupled_weight_decay", true}, {"decay_after_update", true}});
  }
};

class GaLoreAdafactor final : public GaLore {
 public:
  explicit GaLoreAdafactor(OptionReader& option) : GaLore(option) {
    rules::Adafactor::Options& o = sweeps.adafactor;
    o.describe(option);
    if (const char* conflict = rules::Adafactor::conflict(o)) throw Error(conflict);
    sweeps.inner_momentum = o.beta1;
    // The rate depends on the weight, so the sweeps work it out.
    run_over(option,
             {{"rule", "adafactor"},
              {"eps", List{o.eps[0], o.eps[1]}},
              {"clip_threshold", o.clip_threshold},
              {"decay_rate", o.decay_rate},
              {"beta1", o.beta1 == kUnset ? Value() : Value(o.beta1)},
              {"torch_form", o.torch_form},
              {"scale_parameter", false},
              {"relative_step", false}},
             {{"scale_parameter", o.scale_parameter},
              {"relative_step", o.relative_step},
              {"warmup_init", o.warmup_init}});
  }
};

}  // namespace

std::shared_ptr<const Rule> make_galore_adamw(OptionReader& option) {
  return std::make_shared<GaLoreAdamW>(option);
}

std::shared_ptr<const Rule> make_galore_adafactor(OptionReader& option) {
  return std::make_shared<GaLoreAdafactor>(option);
}

}  // namespace schuss::matrix
