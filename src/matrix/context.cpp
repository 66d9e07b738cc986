#include "matrix/context.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace schuss::matrix {

const View& State::operator[](std::string_view name) const {
  for (const auto& [key, view] : entries) {
    if (key == name) return view;
  }
  throw std::logic_error("a matrix rule uses the state '" + std::string(name) + "' without declaring it");
}

void MatrixContext::use(LinearAlgebra& algebra, Device device, int threads) {
  algebra_ = &algebra;
  device_ = device;
  threads_ = threads;
}

std::shared_ptr<void> MatrixContext::reserve(i64 floats) {
  block_bytes_ = 4 * (floats + 32 * kAlignment);  // With room for scalars and for rounding.
  return block_ = host_.scratch(block_bytes_, device_);
}

View MatrixContext::make(const Shape& shape, DType dtype) {
  const i64 bytes =
      4 * kAlignment * ceil_div(greater<i64>(1, shape.elements()) * size_of(dtype), 4 * kAlignment);
  i64 start = 0;
  for (auto piece = in_use_.begin(); piece != in_use_.end() && piece->first < start + bytes; ++piece)
    start = piece->second;
  std::shared_ptr<void> memory;
  if (start + bytes <= block_bytes_) {
    in_use_[start] = start + bytes;
    memory.reset(static_cast<char*>(block_.get()) + start, [this, start](void*) { in_use_.erase(start); });
  } else {
    memory = host_.scratch(bytes, device_);  // A rule has stated too little, which must not cost the run.
  }
  return {{memory.get(), shape, dtype, device_}, memory};
}

View MatrixContext::copy_of(const View& x, DType dtype) {
  View out = make(x.shape, dtype);
  copy(out, x);
  return out;
}

void MatrixContext::make_identity(const View& out) {
  const i64 side = lesser(out.rows(), out.columns());
  algebra_->fill(out, 0);
  algebra_->fill(out.range(0, 0, side).diagonal(), 1);
}

View MatrixContext::norm(const View& x, std::size_t first, bool only) {
  Shape shape = x.shape;
  for (std::size_t i = first; i < (only ? first + 1 : shape.size()); ++i) shape[i] = 1;
  View out = make(shape, x.dtype);
  algebra_->norm(out, x);
  return out;
}

View MatrixContext::product(const View& a, const View& b, double take) {
  View out = make({a.rows(), b.columns()});
  algebra_->multiply(out, 0, a, b, take);
  return out;
}

/// Hosts have no symmetric product of two different matrices, and torch has none at all. So this takes bands
/// of rows up to the diagonal, and mirrors them. Narrower bands would save more, but multiply less well.
void MatrixContext::multiply_symmetric(const View& out, double keep, const View& a, const View& b,
                                       double take) {
  const i64 least_band = device_.kind == Device::cpu ? 128 : 2048;
  const i64 side = out.rows();
  const i64 band = 16 * ceil_div(side, 16 * std::clamp<i64>(side / least_band, 1, 8));
  const std::size_t row = out.dimensions() - 2;
  const std::size_t column = row + 1;
  for (i64 start = 0; start < side; start += band) {
    const i64 rows = lesser(band, side - start);
    const View lower = out.range(row, start, rows);
    algebra_->multiply(lower.range(column, 0, start + rows), keep, a.range(row, start, rows),
                       b.range(column, 0, start + rows), take);
    if (start > 0)
      copy(out.range(row, 0, start).range(column, start, rows), lower.range(column, 0, start).t());
  }
}

void MatrixContext::add_gram(const View& out, double keep, const View& x, std::size_t dimension,
                             double take) {
  const View three = x.around(dimension);
  const i64 side = three.shape[1];
  const i64 rest = x.shape.elements() / side;
  const View unfolded =
      three.shape[2] == 1 ? x.as({rest, side}).t() : dense(three.swapped(0, 1)).as({side, rest});
  multiply_symmetric(out, keep, unfolded, unfolded.t(), take);
}

View MatrixContext::along(const View& x, std::size_t dimension, const View& matrix) {
  const View three = x.around(dimension);
  if (three.shape[2] == 1) return product(x.as({three.shape[0], three.shape[1]}), matrix.t()).as(x.shape);
  const View out = make(three.shape);
  algebra_->multiply(out, 0, matrix.split(0, 1), three, 1);
  return out.as(x.shape);
}

std::vector<double> MatrixContext::download(const View& x) {
  std::vector<double> values(x.shape.elements());
  copy(TensorView{values.data(), x.shape, DType::float64}, x);
  return values;
}

View MatrixContext::upload(std::vector<double> values, const Shape& shape) {
  return copy_of(TensorView{values.data(), shape, DType::float64});
}

std::optional<MatrixContext::Spectrum> MatrixContext::spectrum(const View& a) {
  const i64 side = a.rows();
  const View wide = copy_of(a, DType::float64);
  // Solvers need not return on what is not finite.
  if (!std::isfinite(size(wide))) return std::nullopt;
  for (const View& matrix : {a, wide}) {
    const View values = make({side}, matrix.dtype);
    const View vectors = make(a.shape, matrix.dtype);
    if (!algebra_->eigh(values, vectors, matrix) || !std::isfinite(size(vectors))) continue;
    Spectrum found = {download(values), make(a.shape)};
    if (!std::ranges::all_of(found.values, is_finite)) continue;
    std::ranges::reverse(found.values);
    std::vector<std::int64_t> backwards(side);
    std::iota(backwards.rbegin(), backwards.rend(), 0);
    algebra_->select(found.vectors, vectors.dtype == DType::float32 ? vectors : copy_of(vectors), 1,
                     backwards);
    return found;
  }
  return std::nullopt;
}

View MatrixContext::pointwise(const Group& group, const View& grad, const State& state, i64 count) {
  View change = make(grad.shape);
  algebra_->fill(change, 0);
  const View step = make({});
  algebra_->fill(step, double(count - 1));
  pointwise_state_ = state;
  pointwise_state_.entries.emplace_back("step", TensorView{step.data, {}, step.dtype, step.device});
  const Parameter parameter = {.weight = change.tensor(), .grad = grad.tensor()};
  pointwise_.step({&group, 1}, {&parameter, 1}, {.threads = threads_});
  return change;
}

/// It begins a step and never finishes it. No tensor is read before that, so any address serves for them.
void MatrixContext::prepare_pointwise(const Options& options, const Shape& shape) {
  pointwise_state_ = {};
  const Group group = {options};
  const TensorView tensor = {this, shape, DType::float32, device_};
  const Parameter parameter = {.weight = tensor, .grad = tensor};
  pointwise_.begin({&group, 1}, {&parameter, 1}, {.threads = threads_});
}

std::optional<TensorView> MatrixContext::find(std::size_t /*parameter*/, const char* name) {
  return pointwise_state_.entries.empty() ? std::nullopt : std::optional(pointwise_state_[name].tensor());
}

TensorView MatrixContext::create(std::size_t /*parameter*/, const StateSpec& spec, Device device) {
  return {this, spec.shape, spec.dtype, device};
}

}  // namespace schuss::matrix
