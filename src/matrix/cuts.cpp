#include "matrix/cuts.h"

#include <numeric>

namespace schuss::matrix {

Cuts::Cuts(OptionReader& option, bool takes_tensors) : takes_tensors_(takes_tensors) {
  constexpr Range kExtent = {.low = 1, .high = 0x1p40};
  option.custom("flatten",
                [&](const Value& value) { return Value(flatten_.emplace(read_flag("flatten", value))); });
  option.flag("transposed", transposed_);
  option.custom("split_sizes", [&](const Value& value) {
    const auto* sizes = value.get_if<List>();
    if (sizes == nullptr || sizes->empty() || sizes->size() > 64) {
      throw Error("'split_sizes' is " + value.repr() +
                  ". Give a list of up to 64 counts of rows, or use 'num_heads'.");
    }
    for (const Value& size : *sizes) split_sizes_.push_back(read_count("split_sizes", size, kExtent));
    return Value(List(split_sizes_.begin(), split_sizes_.end()));
  });
  option.custom("num_heads", [&](const Value& value) {
    return Value(num_heads_ = read_count("num_heads", value, kExtent));
  });
  if (num_heads_ > 1 && !split_sizes_.empty()) {
    throw Error("'split_sizes' and 'num_heads' both cut a matrix between its rows. Leave one out.");
  }
}

std::vector<MatrixStack> Cuts::parts(const View& whole) const {
  const Shape& shape = whole.shape;
  const std::size_t n = shape.size();
  const std::string has = "has shape " + shape.repr();
  if (shape.elements() == 0) return {};
  const bool is_cut = num_heads_ > 1 || !split_sizes_.empty();
  if (takes_tensors_ && (n < 2 || (n > 2 && !flatten_ && !is_cut && !transposed_))) {
    if (n + 2 > Shape::kMaxDimensions) throw Error(has + ", with too many dimensions. Set 'flatten'.");
    return {{whole.as(stacked(1, stacked(1, n == 0 ? Shape{1} : shape)))}};
  }
  if (n < 2) {
    throw Error(has + ", but this rule needs matrices. Put it into a group with \"rule\": \"adamw\", " +
                "or let schuss.build do that.");
  }
  if (n > 2 && !flatten_) {
    throw Error(has +
                ". Set 'flatten' to true if it is a convolution's kernel, or to false if it is a stack " +
                "of matrices such as experts.");
  }
  const bool flat = flatten_.value_or(false);
  const i64 stored_rows = shape[flat ? 0 : n - 2];
  const i64 stored_columns = flat ? shape.elements() / stored_rows : shape[n - 1];
  View stack = whole.as({shape.elements() / stored_rows / stored_columns, stored_rows, stored_columns});
  if (transposed_) stack = stack.t();

  const std::string outputs = has + ", whose " + std::to_string(stack.rows()) + " outputs ";
  const std::string fix = ". Correct that, or set 'transposed' if the outputs are along the other dimension.";
  if (stack.rows() % num_heads_ != 0) throw Error(outputs + "'num_heads' does not divide" + fix);
  if (split_sizes_.empty()) return {{stack.split(1, num_heads_)}};
  if (std::reduce(split_sizes_.begin(), split_sizes_.end()) != stack.rows()) {
    throw Error(outputs + "are not the sum of 'split_sizes'" + fix);
  }
  std::vector<MatrixStack> parts;
  i64 start = 0;
  for (const i64 size : split_sizes_) {
    parts.push_back({stack.range(1, start, size).split(1, 1)});
    start += size;
  }
  return parts;
}

}  // namespace schuss::matrix
