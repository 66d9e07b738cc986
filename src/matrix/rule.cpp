#include "matrix/rule.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <tuple>

#include "formats/formats.h"

namespace schuss::matrix {
namespace {

/// Nothing is read through it.
View shape_only(const Shape& shape) { return TensorView{.shape = shape}; }

Shape matrix_shape(const MatrixStack& part) {
  return Shape(std::span(part.shape.begin() + 2, part.shape.end()));
}

}  // namespace

std::span<const Entry> entries() {
  static const Entry kEntries[] = {
      {"muon", 1e-3, 0.1, make_muon, "momentum_buffer"},
      {"normuon", 0.01, 0.01, make_normuon, "momentum"},
      {"dion", 0.01, 0.01, make_dion, nullptr, nullptr, kDionMoments},
      {"dion2", 0.01, 0.01, make_dion2, nullptr, nullptr, kDionMoments},
      {"shampoo", 0.01, 0, make_shampoo, nullptr, nullptr, kShampooMoments},
      {"soap", 3e-3, 0.01, make_soap, nullptr, nullptr, kSoapMoments},
      {"galore_adamw", 1e-3, 0, make_galore_adamw, nullptr, "adam"},
      {"galore_adafactor", kUnset, 0, make_galore_adafactor, nullptr, "adafactor"},
  };
  return kEntries;
}

std::span<const std::string_view> opt_in_options() {
  static constexpr std::string_view kKeys[] = {"ns_margin",           "row_equilibrate", "renormalize",
                                               "adjust_weight_decay", "beta2",           "neuron_axis"};
  return kKeys;
}

const char* interned(const std::string& name) {
  static std::mutex mutex;
  static std::set<std::string> names;
  const std::lock_guard lock(mutex);
  return names.insert(name).first->c_str();
}

std::string_view without_part(std::string_view name) {
  return name.starts_with("part") ? name.substr(name.find('_') + 1) : name;
}

Rule::Rule(OptionReader& option, bool takes_tensors, std::span<const rules::Field> moments)
    : cuts_(option, takes_tensors), moments_(moments) {
  if (const Value* given = option.find("state_dtype")) state_dtype_ = *given;
}

const rules::Field* Rule::moment_named(std::string_view name) const {
  const auto moment = std::ranges::find(moments_, name, &rules::Field::name);
  return moment != moments_.end() ? &*moment : nullptr;
}

std::vector<StateSpec> Rule::stored_state(const Shape& matrix) const {
  std::vector<StateSpec> specs;
  for (const StateSpec& spec : state(matrix)) {
    const rules::Field* moment = moment_named(spec.name);
    std::ranges::copy(moment != nullptr ? moment_specs(*moment, spec.shape, state_dtype_) : std::vector{spec},
                      std::back_inserter(specs));
  }
  return specs;
}

std::vector<StateSpec> Rule::state_of(const Shape& parameter) const {
  const std::vector<MatrixStack> all = parts(shape_only(parameter));
  std::vector<StateSpec> specs;
  for (std::size_t i = 0; i < all.size(); ++i) {
    for (StateSpec spec : stored_state(matrix_shape(all[i]))) {
      if (all.size() > 1) spec.name = interned("part" + std::to_string(i) + "_" + spec.name);
      if (all[i].count() > 1) spec.shape = stacked(all[i].count(), spec.shape);
      spec.owned = true;
      specs.push_back(spec);
    }
  }
  return specs;
}

double Rule::work_of(const Shape& parameter) const {
  std::ignore = decay_factor_of(parameter);  // Front ends ask for the work to check a shape.
  double total = 0;
  for (const MatrixStack& part : parts(shape_only(parameter)))
    total += double(part.count()) * work(matrix_shape(part));
  return total;
}

double Rule::decay_factor_of(const Shape& parameter) const {
  std::set<double> factors;
  for (const MatrixStack& part : parts(shape_only(parameter)))
    factors.insert(decay_factor(matrix_shape(part)));
  if (factors.size() > 1) {
    throw Error("has shape " + parameter.repr() +
                ", whose blocks in 'split_sizes' get different factors on " +
                "the learning rate, so 'adjust_weight_decay' has no one value. Use 'wd_mult' in its place.");
  }
  return factors.empty() ? 1 : *factors.begin();
}

WorkingMemory Rule::memory_of(const MatrixContext& context, const Shape& parameter) const {
  // On the CPU, torch casts a result through a temporary.
  WorkingMemory all = {.host = context.device().kind == Device::cpu ? parameter.elements() : 0};
  for (const MatrixStack& part : parts(shape_only(parameter))) {
    auto [batch, update, host] = memory(context, matrix_shape(part));
    if (is_narrow(state_dtype_) && !host_keeps_state)
      update += std::ssize(moments_) * matrix_shape(part).elements();
    all = {all.batch + part.count() * batch, greater(all.update, update), greater(all.host, host)};
  }
  return all;
}

void Rule::prepare(MatrixContext& context, const Shape& parameter) const {
  if (inner.empty()) return;
  for (const MatrixStack& part : parts(shape_only(parameter)))
    context.prepare_pointwise(inner, inner_shape(matrix_shape(part)));
}

void Rule::update_decoded(MatrixContext& context, MatrixStep& step) const {
  std::vector<Recoding> narrow;
  for (auto& [name, view] : step.state.entries) {
    const rules::Field* moment = moment_named(name);
    if (moment == nullptr || view.dtype == DType::float32) continue;
    StoredField stored = {view.tensor()};
    if (view.dtype == DType::uint8) stored.scales = step.state[std::string(name) + "_scale"].tensor();
    view = context.make(view.shape);
    const u32 noise_key = formats::noise_key(step.seed, u32(narrow.size()), step.count);
    step.recode(narrow.emplace_back(Recoding{view.tensor(), stored, moment->kind, false, noise_key}));
  }
  update(context, step);
  for (Recoding& moment : narrow) {
    moment.encodes = true;
    step.recode(moment);
  }
}

bool Rule::update_parameter(MatrixContext& context, const MatrixStep& parameter,
                            std::span<const TensorView> tensors) const {
  bool worked = true;
  u32 number = 0;
  for (const MatrixStack& part : parts(parameter.x)) {
    const std::vector<StateSpec> specs = stored_state(matrix_shape(part));
    for (i64 i = 0; i < part.count(); ++i) {
      MatrixStep step = parameter;
      step.x = part.matrix(i);
      step.seed = formats::noise_key(parameter.seed, number++, 0);
      for (std::size_t k = 0; k < specs.size(); ++k) {
        const Shape& shape = specs[k].shape;
        step.state.entries.emplace_back(specs[k].name, View(tensors[k]).as(shape, i * shape.elements()));
      }
      update_decoded(context, step);
      worked &= !step.failed;
    }
    tensors = tensors.subspan(specs.size());
  }
  return worked;
}

Options Rule::inner_with(double momentum, double beta2) const {
  Options options = inner;
  if (const Value* betas = inner.find("betas")) {
    options["betas"] = List{momentum, beta2 != kUnset ? Value(beta2) : betas->get_if<List>()->back()};
  } else if (momentum != kUnset) {
    options["beta1"] = momentum;
  }
  return options;
}

}  // namespace schuss::matrix
