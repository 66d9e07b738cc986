#include "recipe/storage_layout.h"

namespace schuss {
namespace {

using formats::Format;

/// Below these, scales would eat the saving, or there is next to nothing to save.
constexpr i64 kLeastNarrowElements = 4096;
constexpr i64 kLeastInt8Columns = 32;

Format weight_format(Settings::Master master, DType dtype) {
  if (dtype == DType::float32) return formats::kFp32;
  if (dtype == DType::bfloat16) {
    constexpr Format kByMaster[] = {formats::kSplit16,    formats::kSplit16,        formats::kSplit8,
                                    formats::kMasterBf16, formats::kStochasticBf16, formats::kBf16};
    return kByMaster[master];
  }
  if (dtype != DType::float16) {
    throw Error(std::string("is ") + name_of(dtype) +
                ", but must be float32, bfloat16 or float16. Convert it.");
  }
  if (master == Settings::kNoMaster) return formats::kFp16;
  if (master == Settings::kAuto || master == Settings::kFp32Master) return formats::kMasterFp16;
  throw Error("is float16, for which 'master' must be 'auto', 'fp32' or 'none'. The others need bfloat16.");
}

/// Every rank must come to the same answer, which its own count of columns does not ensure: of 768 columns
/// cut into 256, 384 and 128, the first would pass for a third.
bool fits_blocks(const Shape& shape, const Shard* shard) {
  const Shape& whole = shard != nullptr ? shard->global_shape : shape;
  if (whole.size() < 2 || whole[whole.size() - 1] < kLeastInt8Columns) return false;
  const i64 columns = shape[shape.size() - 1];
  if (shard == nullptr || columns == whole[whole.size() - 1]) return true;
  return shard->even_columns && columns % formats::kBlock == 0;
}

Format field_format(const Settings& settings, rules::Field::Kind kind, const Shape& whole, bool blocks) {
  if (settings.state_dtype == Settings::kFp32State || kind >= rules::Field::kWeightLike ||
      whole.elements() < kLeastNarrowElements) {
    return formats::kFp32;
  }
  if (settings.state_dtype == Settings::kBf16State) return formats::kStochasticBf16;
  if (!blocks) return formats::kFp32;
  return kind == rules::Field::kSigned ? formats::kSignedInt8 : formats::kUnsignedInt8;
}

void check_shard(const Shape& shape, const Shard& shard) {
  bool fits = shard.global_shape.size() == shape.size() && shard.offset.size() == shape.size();
  for (std::size_t i = 0; fits && i < shape.size(); ++i) {
    fits = shape[i] == 0 || shard.offset[i] + shape[i] <= shard.global_shape[i];
  }
  if (fits) return;
  throw Error("is a shard of shape " + shape.repr() + " at " + shard.offset.repr() +
              ", which does not lie in " + shard.global_shape.repr() +
              ". Correct its offset or global shape.");
}

i64 product(const Shape& shape, std::size_t from, std::size_t to) {
  i64 count = 1;
  for (std::size_t i = from; i < to; ++i) count *= shape[i];
  return count;
}

}  // namespace

StorageLayout::StorageLayout(const Settings& settings, DType dtype, const Shape& shape, const Shard* shard)
    : settings(settings),
      shape(shape),
      whole_shape(shard != nullptr ? shard->global_shape : shape),
      modifiers(settings.modifiers & ~(shape.size() < 2 ? modifiers::kHyperball : 0)),
      factored(!settings.rule->lines.empty() && shape.size() >= 2),
      unused(settings.rule->unused(settings.record.options, factored)),
      stored((((2U << settings.rule->fields.size()) - 1) & ~unused) | rules::kWeight) {
  if (shard != nullptr) check_shard(shape, *shard);
  formats[0] = weight_format(settings.master, dtype);
  bool by_rows = factored;
  for (int p = 1; p < kPlanes; ++p) {
    if ((stored >> p & 1) == 0) continue;
    formats[p] =
        field_format(settings, settings.rule->fields[p - 1].kind, whole_shape, fits_blocks(shape, shard));
    by_rows |= is_blocked(p);
    if (settings.rule->fields[p - 1].kind == rules::Field::kScratch) scratch |= 1U << p;
  }
  if (settings.matrix) owned = settings.matrix->state_of(whole_shape);
  place(shard != nullptr ? shard->offset : Shape(), by_rows);
}

/// Merges the dimensions into matrices, rows and columns. Only the first of a merged run may be cut.
void StorageLayout::place(const Shape& offset, bool by_rows) {
  const std::size_t n = shape.size();
  std::size_t last_cut = 0;
  for (std::size_t i = 1; i < n; ++i) last_cut = shape[i] != whole_shape[i] ? i : last_cut;
  const std::size_t columns_from = by_rows ? n - 1 : greater<std::size_t>(last_cut, is_stack() ? 1 : 0);
  std::size_t rows_from = factored || is_stack() ? n - 2 : 0;
  for (std::size_t i = 1; !factored && i < columns_from; ++i)
    rows_from = shape[i] != whole_shape[i] ? i : rows_from;
  for (std::size_t i = 1; i < rows_from; ++i) {
    if (shape[i] == whole_shape[i]) continue;
    throw Error("is sharded along too many of its " + std::to_string(n) +
                " dimensions. Shard it along the first and the last two only.");
  }
  const auto extents = [&](const Shape& of) {
    return Extents{product(of, 0, rows_from), product(of, rows_from, columns_from),
                   product(of, columns_from, n)};
  };
  const auto start = [&](std::size_t from, std::size_t to) {
    return from < to && from < offset.size() ? offset[from] * product(whole_shape, from + 1, to) : 0;
  };
  local = extents(shape);
  whole = extents(whole_shape);
  first = {start(0, rows_from), start(rows_from, columns_from), start(columns_from, n)};
}

StateSpec StorageLayout::field_spec(int plane) const {
  const DType wide = formats[plane] == formats::kFp32 ? DType::float32 : DType::bfloat16;
  return {settings.rule->fields[plane - 1].name, StateSpec::element, is_blocked(plane) ? DType::uint8 : wide,
          shape};
}

StateSpec StorageLayout::scale_spec(int plane) const {
  Shape blocks = shape;
  blocks[shape.size() - 1] = ceil_div(local.columns, formats::kBlock);
  return {settings.rule->scale_names[plane - 1].c_str(), StateSpec::block, DType::int32, blocks};
}

StateSpec StorageLayout::line_spec(int which) const {
  Shape lines(std::span(whole_shape.begin(), whole_shape.size() - 1));
  lines[lines.size() - 1] = which == 0 ? whole.rows : whole.columns;
  return {settings.rule->lines[which], which == 0 ? StateSpec::row : StateSpec::column, DType::float32,
          lines};
}

StateSpec StorageLayout::master_spec() const {
  if (formats[0] >= formats::kMasterBf16) return {"master_weight", StateSpec::element, DType::float32, shape};
  return {"weight_remainder", StateSpec::element,
          formats[0] == formats::kSplit16 ? DType::int16 : DType::int8, shape};
}

std::vector<StateSpec> state_specs(const Options& options, DType dtype, const Shape& shape,
                                   const Shard* shard) {
  const Settings settings(options);
  std::vector<StateSpec> specs;
  about_parameter([&] {
    StorageLayout(settings, dtype, shape, shard).each_state([&](const StateSpec& spec, StateRole) {
      specs.push_back(spec);
    });
  });
  return specs;
}

bool is_matrix_rule(const Options& options) { return Settings(options).matrix != nullptr; }

}  // namespace schuss
