#include "schuss/convert.h"

#include <algorithm>
#include <array>

#include "recipe/settings.h"

namespace schuss {
namespace {

using formats::kBlock;
static_assert(kBlock == kScaleBlock);

void check(const TensorView& tensor, const Shape& shape, std::initializer_list<DType> dtypes) {
  if (tensor.device.kind == Device::cpu && tensor.shape == shape &&
      std::ranges::find(dtypes, tensor.dtype) != dtypes.end()) {
    return;
  }
  std::string wanted;
  for (const DType dtype : dtypes) wanted.append(wanted.empty() ? "" : " or ").append(name_of(dtype));
  throw Error("state to convert is " + std::string(name_of(tensor.dtype)) + " of shape " +
              tensor.shape.repr() + " on " + tensor.device.name() + ". Pass " + wanted + " of shape " +
              shape.repr() + " on the CPU.");
}

/// Calls `visit(Codec{})` for the field's format, once its tensors are known to fit it.
template <class Visit>
void with_codec(const StoredField& field, rules::Field::Kind kind, const Shape& shape, Visit visit) {
  check(field.values, shape, {DType::float32, DType::bfloat16, DType::uint8});
  if (field.values.dtype == DType::float32) return visit(formats::Fp32{});
  if (field.values.dtype == DType::bfloat16) return visit(formats::Bf16{});
  if (!field.scales || shape.empty()) throw Error("8-bit state to convert has no scales. Pass them too.");
  Shape blocks = shape;
  blocks[shape.size() - 1] = ceil_div(shape[shape.size() - 1], kBlock);
  check(*field.scales, blocks, {DType::int32});
  kind == rules::Field::kSigned ? visit(formats::Int8<true>{}) : visit(formats::Int8<false>{});
}

/// Returns the scale. Noise of half a code makes stochastic rounding round to nearest.
template <class Codec>
u32 round_to_nearest_codes(std::span<const float> values, typename Codec::Word* codes) {
  const auto half = [](float x, u32 noise) { return Codec::Half::encode(x, noise).word; };
  u32 largest = 0;
  u32 below_smallest = ~0U;
  for (const float x : values) {
    largest = greater(largest, Codec::magnitude(half(x, 0xffff)));
    below_smallest = lesser(below_smallest, Codec::magnitude(half(x, 0)) - 1);
  }
  const u32 scale = Codec::scale_for(largest, lesser(below_smallest, largest - 1));
  const u32 noise = 0x8000U << (scale & 15U);
  for (const float x : values) *codes++ = Codec::encode(half(x, noise & 0xffff), noise >> 16, scale);
  return scale;
}

template <class From, class To>
void convert_block(const StoredField& from, const StoredField& to, i64 offset, i64 block, i64 count) {
  const auto* source = static_cast<const typename From::Word*>(from.values.data) + offset;
  auto* target = static_cast<typename To::Word*>(to.values.data) + offset;
  const auto scales = [](const StoredField& field) {
    return static_cast<u32*>(field.scales.value_or(TensorView{}).data);
  };
  u32 scale = 0;
  if constexpr (From::kBlocked) scale = scales(from)[block];
  std::array<float, kBlock> values;
  for (i64 i = 0; i < count; ++i) values[i] = From::template decode<float>({u32(source[i])}, scale);
  if constexpr (To::kBlocked) {
    scales(to)[block] = round_to_nearest_codes<To>(std::span(values).first(count), target);
  } else {
    for (i64 i = 0; i < count; ++i) target[i] = To::encode(values[i], 0U).word;
  }
}

template <class Visit>
void with_master_codec(const TensorView& master, const Shape& shape, Visit visit) {
  check(master, shape, {DType::int16, DType::int8, DType::float32});
  if (master.dtype == DType::float32) return visit(formats::Master<formats::Bf16>{});
  master.dtype == DType::int16 ? visit(formats::Split<i16>{}) : visit(formats::Split<i8>{});
}

}  // namespace

void convert_field(const Options& options, std::string_view name, const StoredField& from,
                   const StoredField& to) {
  const RuleInfo* rule = find_rule(options.at("rule")).rule;
  if (rule->matrix != nullptr && rule->matrix->inner != nullptr) rule = find_rule(rule->matrix->inner).rule;
  const bool has_moments = rule->matrix != nullptr && !rule->matrix->moments.empty();
  const std::span<const rules::Field> fields = has_moments ? rule->matrix->moments : rule->fields;
  const auto field = std::ranges::find(fields, matrix::without_part(name), &rules::Field::name);
  if (field == fields.end()) throw Error("the rule has no state '" + std::string(name) + "' to convert.");
  const Shape& shape = from.values.shape;
  const i64 columns = shape.empty() ? 1 : shape[shape.size() - 1];
  with_codec(from, field->kind, shape, [&]<class From>(From) {
    with_codec(to, field->kind, shape, [&]<class To>(To) {
      for (i64 offset = 0, block = 0; offset < shape.elements(); ++block) {
        const i64 count = lesser<i64>(kBlock, columns - offset % columns);
        convert_block<From, To>(from, to, offset, block, count);
        offset += count;
      }
    });
  });
}

void convert_master(const TensorView& weight, const TensorView& from, const TensorView& to) {
  check(weight, weight.shape, {DType::bfloat16});
  const auto* words = static_cast<const u16*>(weight.data);
  const i64 count = weight.shape.elements();
  with_master_codec(from, weight.shape, [&]<class From>(From) {
    with_master_codec(to, weight.shape, [&]<class To>(To) {
      const auto* source = static_cast<const typename From::Extra*>(from.data);
      auto* target = static_cast<typename To::Extra*>(to.data);
      for (i64 i = 0; i < count; ++i) {
        target[i] = To::extra_beside(words[i], From::template decode<float>({words[i], u32(source[i])}, 0));
      }
    });
  });
}

}  // namespace schuss
