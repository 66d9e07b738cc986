#include "matrix/orthogonalise.h"

#include <cmath>
#include <map>

namespace schuss::matrix {
namespace {

constexpr i64 kMaxSteps = 99;

using Table = std::array<std::array<double, 3>, 5>;

/// Jiacheng You's, which Dion's Muon has.
constexpr Table kYou = {{{4.0848, -6.8946, 2.9270},
                         {3.9505, -6.3029, 2.6377},
                         {3.7418, -5.5913, 2.3037},
                         {2.8769, -3.1427, 1.2046},
                         {2.8366, -3.0525, 1.2012}}};

/// DeepSeek-V4 takes eight steps with Jordan's coefficients, and then two that converge.
constexpr std::array<double, 3> kJordan = {3.4445, -4.775, 2.0315}, kConverging = {2, -1.5, 0.5};
constexpr i64 kJordanSteps = 8;

/// Polar Express (Amsel et al., arXiv:2505.16932), for a matrix whose norm is a little below 1.
constexpr double kDionMargin = 1.02;
constexpr Table kPolarExpress = {{{8.156554525, -22.483292926, 15.878769915},
                                  {4.042929935, -2.808917466, 0.500017845},
                                  {3.891667802, -2.772484153, 0.506064818},
                                  {3.285753658, -2.368129493, 0.464490242},
                                  {2.346541326, -1.709782838, 0.423235512}}};

/// The Gram form has fewer operations unless the matrix is nearly square, but bf16 is too coarse for it.
bool uses_gram(i64 rows, i64 columns, DType dtype) {
  return 4 * columns >= 5 * rows && dtype != DType::bfloat16;
}

/// out = keep addend + take a b, which is symmetric.
void symmetric_sum(MatrixContext& context, const View& out, double keep, const View& addend, const View& a,
                   const View& b, double take = 1) {
  context.copy(out, addend);
  context.multiply_symmetric(out, keep, a, b, take);
}

}  // namespace

Orthogonaliser::Orthogonaliser(OptionReader& option, const Value& default_coefficients) {
  option.optional("ns_margin", margin_, Range{.low = 1});
  Value stated = read_table(default_coefficients);
  option.custom(
      "ns_coefficients", [&](const Value& value) { return stated = read_table(value); },
      default_coefficients);
  i64 steps = 5;
  option.count("ns_steps", steps, {.low = 0, .high = kMaxSteps});
  if (stated == Value("deepseekv4") && steps <= kJordanSteps) {
    throw Error("'ns_coefficients' is 'deepseekv4', which has ten steps, but 'ns_steps' is " +
                std::to_string(steps) + ". Set 'ns_steps' to 10.");
  }
  table_.resize(steps, Triple(table_.back()));
  constexpr std::string_view kTypes[] = {"auto", "fp32", "bf16", "fp16"};
  option.choice("ns_dtype", type_, kTypes);
}

Value Orthogonaliser::read_table(const Value& value) {
  constexpr std::string_view kKey = "ns_coefficients";
  const auto* list = value.get_if<List>();
  if (list == nullptr) {
    constexpr std::string_view kNames[] = {"you", "quintic", "polar_express", "deepseekv4"};
    const std::string_view name = kNames[read_choice(kKey, value, kNames)];
    const Table& table = name == "polar_express" ? kPolarExpress : kYou;
    table_.assign(table.begin(), table.end());
    if (name == "deepseekv4") {
      table_.assign(kJordanSteps, kJordan);
      table_.push_back(kConverging);
    } else if (name == "polar_express" && margin_ == kUnset) {
      constexpr double m = kDionMargin;  // Dividing X by it comes to this.
      table_[0] = {table[0][0] / m, table[0][1] / (m * m * m), table[0][2] / (m * m * m * m * m)};
    }
    return std::string(name);
  }
  const bool is_table =
      !list->empty() && std::ssize(*list) <= kMaxSteps && list->front().get_if<List>() != nullptr;
  table_.clear();
  List clean;
  for (const Value& row : is_table ? *list : List{value}) {
    const auto* three = row.get_if<List>();
    if (three == nullptr || three->size() != 3) {
      throw Error("'ns_coefficients' has " + row.repr() +
                  ". Give three numbers, or a list of up to 99 such triples.");
    }
    Triple& triple = table_.emplace_back();
    for (int i = 0; i < 3; ++i) triple[i] = read_number(kKey, (*three)[i]);
    clean.emplace_back(List(triple.begin(), triple.end()));
  }
  return is_table ? Value(clean) : clean[0];
}

double Orthogonaliser::work(const Shape& matrix) const {
  const auto side = double(lesser(matrix[0], matrix[1]));
  return double(table_.size() + 1) * side * (double(matrix.elements()) + 2.5 * side * side);
}

DType Orthogonaliser::working_type(const MatrixContext& context) const {
  constexpr DType kByOption[] = {DType::float32, DType::bfloat16, DType::float16};
  return type_ == kAuto ? context.algebra().fastest_type(context.device()) : kByOption[type_ - kFp32];
}

i64 Orthogonaliser::memory(const MatrixContext& context, const Shape& matrix) const {
  const DType dtype = working_type(context);
  const i64 side = lesser(matrix[0], matrix[1]);
  const i64 squares = uses_gram(side, greater(matrix[0], matrix[1]), dtype) ? 4 : 2;
  return (2 * matrix.elements() + squares * side * side) * size_of(dtype) / 4;
}

View Orthogonaliser::plain(MatrixContext& context, View x) const {
  const Shape square = {x.shape[0], x.rows(), x.rows()};
  const View gram = context.make(square, x.dtype);
  const View polynomial = context.make(square, x.dtype);
  View next = context.make(x.shape, x.dtype);
  for (const auto& [a, b, c] : table_) {
    context.multiply_symmetric(gram, 0, x, x.t(), 1);
    symmetric_sum(context, polynomial, b, gram, gram, gram, c);
    context.copy(next, x);
    context.algebra().multiply(next, a, polynomial, x, 1);
    std::swap(x, next);
  }
  return x;
}

/// The same function, iterated on the small Gram matrix R = X X' (Zhang, Amsel, Chen and Dao, 2026). With
/// Z = b R + c R R, a step multiplies X by a + Z, and so R by that on both sides; Q collects the factors.
/// Rounding gives R negative eigenvalues, which every step enlarges, so it is formed afresh after the first
/// two steps and then after every three.
View Orthogonaliser::by_gram(MatrixContext& context, View x) const {
  const Shape square = {x.shape[0], x.rows(), x.rows()};
  const View r = context.make(square, x.dtype);
  const View z = context.make(square, x.dtype);
  View q = context.make(square, x.dtype);
  View spare = context.make(square, x.dtype);
  View next = context.make(x.shape, x.dtype);
  for (std::size_t first = 0, end = 0; first < table_.size(); first = end) {
    end = lesser(table_.size(), first + (first == 0 ? 2 : 3));
    context.multiply_symmetric(r, 0, x, x.t(), 1);
    for (std::size_t i = first; i < end; ++i) {
      const auto [a, b, c] = table_[i];
      symmetric_sum(context, z, b, r, r, r, c);
      if (i == first) {
        context.copy(q, z);
        context.apply(q.diagonal(), MatrixContext::Operation::add, a);
      } else {
        symmetric_sum(context, spare, a, q, q, z);
        std::swap(q, spare);
      }
      if (i + 1 == end) break;
      symmetric_sum(context, spare, a, r, r, z);
      symmetric_sum(context, r, a, spare, z, spare);
    }
    context.algebra().multiply(next, 0, q, x, 1);
    std::swap(x, next);
  }
  return x;
}

void Orthogonaliser::run(MatrixContext& context, std::span<const MatrixStack> parts,
                         std::span<const double> factors, double eps) const {
  struct Member {
    View wide;
    double factor;
    i64 start;
  };
  struct Stack {
    std::vector<Member> members;
    i64 count = 0;
  };
  std::map<std::pair<i64, i64>, Stack> stacks;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const View wide = parts[i].rows() > parts[i].columns() ? parts[i].t() : View(parts[i]);
    Stack& stack = stacks[{wide.rows(), wide.columns()}];
    stack.members.push_back({wide, factors[i], stack.count});
    stack.count += parts[i].count();
  }
  for (const auto& [extents, stack] : stacks) {
    const auto [rows, columns] = extents;
    View x = context.make({stack.count, rows, columns}, working_type(context));
    const auto place = [&](const Member& m) { return x.range(0, m.start, 1).as(m.wide.shape); };
    for (const Member& member : stack.members) {
      const View norm = context.norm(member.wide, 2);
      if (margin_ != kUnset) context.apply(norm, MatrixContext::Operation::multiply, margin_);
      context.apply(norm,
                    margin_ != kUnset ? MatrixContext::Operation::add : MatrixContext::Operation::maximum,
                    greater(eps, 1e-30));
      context.algebra().apply(MatrixContext::Operation::divide, place(member), member.wide, norm);
    }
    x = uses_gram(rows, columns, x.dtype) ? by_gram(context, std::move(x)) : plain(context, std::move(x));
    for (const Member& member : stack.members) {
      // In fp32, since a 16-bit product would round the factor in.
      context.copy(member.wide, place(member));
      if (member.factor != 1) context.apply(member.wide, MatrixContext::Operation::multiply, member.factor);
    }
  }
}

}  // namespace schuss::matrix
