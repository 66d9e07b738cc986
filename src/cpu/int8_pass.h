/// A pass over whole tiles with 8-bit state, from stored words to stored words.
///
/// Such a pass is bound by instructions and not by memory. This one decodes inside the rule's loop and keeps
/// only the upper halves of the new state, which takes about half as many as a loop for each codec does. Its
/// results are the same.
#pragma once

#include "cpu/rule_module.h"
#include "cpu/streams.h"

namespace schuss::cpu {
namespace {

template <class Rule, class Pass, class Weight, class Grad>
class Int8Pass {
  static constexpr bool kIsFp32 = std::is_same_v<Weight, formats::Fp32>;
  using Order = std::conditional_t<kIsFp32, InOrder, EvenOdd>;

 public:
  /// A third field is rare, and left to the general loops.
  static constexpr int kFields = lesser<int>(2, std::extent_v<decltype(Rule::kFields)>);
  template <int kField>
  static constexpr bool kIsSigned = Rule::kFields[kField].kind == rules::Field::kSigned;

  static i64 run(const TensorRecord& tensor, const void* grads, const TensorStep& step, formats::Noise noise,
                 const Tile& first, i64 tiles) {
    const auto coefficients = step.coefficients.get<typename Rule::Coefficients>();
    const float grad_scale = step.grad_scale;
    Counters<Order> counters(noise, first.position);
    const Stored<Weight> weight(tensor.planes[0], first.offset);
    const Stored<Grad> grad({const_cast<void*>(grads)}, first.offset);
    u8* codes[kFields];
    u32* all_scales[kFields];
    for (int f = 0; f < kFields; ++f) {
      codes[f] = static_cast<u8*>(tensor.planes[1 + f].words) + first.offset;
      all_scales[f] = static_cast<u32*>(tensor.planes[1 + f].extra) + first.block;
    }

    for (i64 tile = 0; tile < tiles; ++tile) {
      const i64 start = tile * kBlock;
      const u32 scales[] = {all_scales[0][tile], all_scales[kFields - 1][tile]};
      Buffers buffers;
      const auto run_vectors = [&](i64 i) __attribute__((always_inline)) {
        const Pair w = decode(weight, start + i);
        const Pair g = decode(grad, start + i);
        rules::Element<Floats> a = {.weight = Floats(w.a), .grad = grad_scale * Floats(g.a)};
        rules::Element<Floats> b = {.weight = Floats(w.b), .grad = grad_scale * Floats(g.b)};
        each_field<~0U>([&]<class Codec>(Codec, int f) __attribute__((always_inline)) {
          const Shorts words =
              lane::load_shorts(reinterpret_cast<const typename Codec::Word*>(codes[f]) + start + i);
          const Pair state = Order::from_upper(Codec::upper_half(words, scales[f]));
          a.state[f] = Floats(state.a);
          b.state[f] = Floats(state.b);
        });
        Pass::run(a, coefficients);
        Pass::run(b, coefficients);
        lane::write(buffers.weights[0] + i, rules::new_weight(a));
        lane::write(buffers.weights[1] + i, rules::new_weight(b));
        const Pair n = counters.draw(buffers.noise + i);
        each_field<Pass::kAccess.writes>([&](auto, int f) __attribute__((always_inline)) {
          lane::write(buffers.halves[f] + i,
                      Order::upper({dithered(a.state[f], n.a), dithered(b.state[f], n.b)}));
        });
      };
      for (i64 i = 0; i < kBlock; i += kStride) {
        weight.template prefetch<kStride>(start + i);
        grad.template prefetch<kStride>(start + i);
        for (int f = 0; f < kFields; ++f) prefetch<kStride>(codes[f] + start + i);
        SCHUSS_UNROLL
        for (int k = 0; k < kStride; k += kShorts) run_vectors(i + k);
      }

      Range ranges[2] = {};
      each_field<Pass::kAccess.writes>([&]<class Codec>(Codec, int f) __attribute__((always_inline)) {
        ranges[f] = Range::of<Codec, Codec::kHasSign>(buffers.halves[f]);
      });
      if (greater(ranges[0].largest, ranges[1].largest) >= formats::kInfiniteHalf) return tile;
      u32 chosen[kFields];
      each_field<Pass::kAccess.writes>([&]<class Codec>(Codec, int f) __attribute__((always_inline)) {
        all_scales[f][tile] = chosen[f] = Codec::scale_for(ranges[f].largest, ranges[f].below_smallest);
      });
      store_weights(weight, start, buffers);
      each_field<Pass::kAccess.writes>([&]<class Codec>(Codec, int f) __attribute__((always_inline)) {
        store_codes<Codec, Codec::kHasSign>(codes[f] + start, buffers.halves[f], buffers.noise, chosen[f]);
      });
    }
    return tiles;
  }

 private:
  /// A cache line of codes.
  static constexpr int kStride = 64;

  /// A tile's new values. One index serves all, since each has two bytes for an element.
  struct alignas(64) Buffers {
    u16 weights[2][kBlock];  ///< The two vectors of each Pair.
    u16 halves[kFields][kBlock];
    u16 noise[kBlock];
  };

  template <u32 kPlanes, class Visit>
  SCHUSS_INLINE static void each_field(Visit visit) {
    if constexpr (has(kPlanes, 1)) visit(formats::Int8<kIsSigned<0>>{}, 0);
    if constexpr (has(kPlanes, 2) && kFields > 1) visit(formats::Int8<kIsSigned<1>>{}, 1);
  }

  template <class Codec>
  SCHUSS_INLINE static Pair decode(const Stored<Codec>& stored, i64 i) {
    if constexpr (kIsFp32) {
      return {lane::load(stored.words + i), lane::load(stored.words + i + kWidth)};
    } else if constexpr (Codec::kHasExtra) {
      const auto [upper, lower] =
          Codec::halves(lane::load_shorts(stored.words + i), lane::load_shorts(stored.extra + i));
      return Order::from_halves(upper, lower);
    } else {
      return Order::from_upper(lane::load_shorts(stored.words + i));
    }
  }

  // Rounding needs no care for NaN where all inputs are bf16: a NaN then has room for the carry in its lower
  // half, while one from fp32 might wrap around to zero. A value that the noise makes infinite shows in the
  // range.

  SCHUSS_INLINE static Words dithered(Floats x, Words noise) {
    using formats::StochasticBf16;
    return kIsFp32 ? StochasticBf16::safely_dithered(x, noise) : StochasticBf16::dithered(x, noise);
  }

  SCHUSS_INLINE static void store_weights(const Stored<Weight>& weight, i64 start, const Buffers& buffers) {
    auto* const words = weight.words + start;
    SCHUSS_UNROLL
    for (int i = 0; i < kBlock; i += 2 * kShorts) {
      Shorts lower[2] = {};
      SCHUSS_UNROLL
      for (int k = 0, at = i; k < 2; ++k, at += kShorts) {
        const auto a = lane::read<Floats>(buffers.weights[0] + at);
        const auto b = lane::read<Floats>(buffers.weights[1] + at);
        if constexpr (kIsFp32) {
          lane::write(words + at, a);
          lane::write(words + at + kWidth, b);
        } else if constexpr (Weight::kHasExtra) {
          const Pair bits = {Weight::rounded(lane::bits(a)), Weight::rounded(lane::bits(b))};
          lane::write(words + at, Order::upper(bits));
          lower[k] = Order::lower(bits);
          if constexpr (Weight::kDropped == 0)
            lane::write(weight.extra + start + at, Weight::remainder(lower[k]));
        } else {
          const Pair noise = Order::from_upper(lane::load_shorts(buffers.noise + at));
          lane::write(words + at, Order::upper({Weight::safely_dithered(a, noise.a >> 16),
                                                Weight::safely_dithered(b, noise.b >> 16)}));
        }
      }
      if constexpr (std::is_same_v<Weight, formats::Split<i8>>) {
        // Weight::remainder, with its flip of the top bit done for both vectors at once.
        lane::store_bytes(weight.extra + start + i, lane::pack(lower[0] >> 8, lower[1] >> 8) ^ 0x80);
      }
    }
  }
};

/// Nothing, unless this is a plain update of fp32 weights from fp32 gradients, or of bf16 from bf16.
template <class Rule, class Pass>
Int8Runner int8_runner(const KernelKey& key, const TensorStep& step) {
  using namespace formats;
  constexpr rules::Access kAccess = Pass::kAccess;
  if constexpr (kAccess.grad && has(kAccess.writes, 0) && has(kAccess.writes, 1) && !kAccess.line_factors) {
    using Fp32Pass = Int8Pass<Rule, Pass, Fp32, Fp32>;
    constexpr u32 kUsed = (2U << Fp32Pass::kFields) - 1;
    if (key.reads != kUsed || key.writes != (kAccess.writes & kUsed) || key.summarise != 0 || key.sums > 0 ||
        key.planes[1] < kSignedInt8 || key.planes[Fp32Pass::kFields] < kSignedInt8 ||
        is_finite(step.grad_limit)) {
      return nullptr;
    }
    if (key.grad == kFp32) return key.planes[0] == kFp32 ? Fp32Pass::run : nullptr;
    if (key.grad != kBf16) return nullptr;
    if (key.planes[0] == kStochasticBf16) return Int8Pass<Rule, Pass, StochasticBf16, Bf16>::run;
    if (key.planes[0] == kSplit16) return Int8Pass<Rule, Pass, Split<i16>, Bf16>::run;
    if (key.planes[0] == kSplit8) return Int8Pass<Rule, Pass, Split<i8>, Bf16>::run;
  }
  return nullptr;
}

}  // namespace
}  // namespace schuss::cpu
