/// The CUDA kernels. Device code: compiler.cpp wraps `sweep` for one KernelKey, or `stage`, in an entry
/// point. A block works on one chunk, and each of its warps on one tile at a time.
#pragma once

#include "cuda/fragment.h"
#include "decide/kernel_key.h"
#include "decide/stages.h"

namespace schuss::cuda {

template <KernelKey kKey>
SCHUSS_INLINE void measure(const Launch& l) {
  using Codec = TypeAt<kKey.grad, formats::All>;
  constexpr int kRun = 16 / sizeof(typename Codec::Word);
  // With a single stream, one tile per warp is too little in flight to fill the memory bus.
  constexpr int kTiles = 4;
  constexpr int kStride = kWarps * formats::kBlock;

  // Backwards, so that the update sweep finds its first gradients still in the L2 cache.
  const i64 number = l.chunks - 1 - blockIdx.x;
  const Job& job = l.job_of(number);
  const Chunk chunk = job.chunk(number);
  const Plane grad = {const_cast<void*>(l.grads[job.tensor])};
  const int count = int(chunk.columns);

  Statistics<kKey.columns()> statistics;
  int zeros = 0;
  for (int start = warp_number() * formats::kBlock; start < count; start += kTiles * kStride) {
    Stored<Codec, kRun> tiles[kTiles];
    SCHUSS_UNROLL
    for (int k = 0; k < kTiles; ++k) {
      tiles[k].load(grad, {.offset = chunk.column + start + k * kStride}, count - start - k * kStride);
    }
    SCHUSS_UNROLL
    for (int k = 0; k < kTiles; ++k) {
      SCHUSS_UNROLL
      for (int j = 0; j < kItems; ++j) {
        // The zeros past the end do no harm to the squares alone.
        if (kKey.summarise != 0 && place<kRun>(j) >= count - start - k * kStride) continue;
        statistics.summarise(column::kGrad, tiles[k].decode(j));
        zeros += tiles[k].decode(j) == 0 ? 1 : 0;
      }
    }
  }
  statistics.add(column::kZeros, zeros);
  statistics.write(l, number);
}

/// One chunk of one pass.
template <KernelKey kKey>
class Update {
  using Rule = typename rules::Numbered<kKey.rule>::Type;
  using Pass = TypeAt<kKey.pass, typename Rule::Passes>;
  template <int kPlane>
  using CodecOf = TypeAt<kKey.planes[kPlane], formats::All>;
  using GradCodec = TypeAt<kKey.grad, formats::All>;

  static constexpr u32 kReads = kKey.reads, kWrites = kKey.writes, kSummarise = kKey.summarise;
  static constexpr int kSums = kKey.sums;
  static constexpr bool kGrad = Pass::kAccess.grad || (kKey.modifiers & modifiers::kCaution) != 0;
  static constexpr bool kAverages = (kKey.modifiers & modifiers::kAverage) != 0;
  static constexpr bool kLineSums = kKey.factored && Pass::kAccess.line_sums;
  static constexpr bool kLineFactors = kKey.factored && Pass::kAccess.line_factors;

  template <class Test>
  static constexpr bool uses_any(Test test) {
    bool any = false;
    formats::All::each([&](auto codec, int format) {
      for (int p = 0; p < kPlanes; ++p)
        any |= (kReads >> p & 1) != 0 && kKey.planes[p] == format && test(codec);
    });
    return any;
  }

  /// With so few bytes to move, instructions set the pace, and a second loop that checks nothing pays.
  static constexpr bool kHasWholeLoop =
      !kKey.factored && uses_any([]<class Codec>(Codec) { return Codec::kNoisy; });
  /// Four fp32 values fill a 16-byte access. Eight would give each thread two, and each half of a sector.
  static constexpr int kRun =
      kKey.grad == formats::kFp32 || kKey.factored || kAverages || uses_any([]<class Codec>(Codec) {
        return sizeof(typename Codec::Word) == 4 || sizeof(typename Codec::Extra) == 4;
      })
          ? 4
          : 8;

 public:
  SCHUSS_INLINE static void run(const Launch& l) {
    const i64 number = blockIdx.x;
    const Job& job = l.job_of(number);
    const TensorRecord& tensor = l.tensors[job.tensor];
    const TensorStep& step = l.tensor_steps[tensor.id];
    if (!step.active && kSummarise == 0) return;
    Update update(l, tensor, l.grads[job.tensor], step);

    const Chunk chunk = job.chunk(number);
    if ((kKey.modifiers & modifiers::kNeedSums) != 0 && !kKey.is_dry_run() && step.active)
      update.factors_ = modifier_factors(l, tensor, chunk.matrix);
    const Tile corner = Tile::at(tensor, chunk.matrix, chunk.row, chunk.column);
    if (!update.run_whole_tiles(tensor, chunk, corner)) update.run_any_tiles(l, job, tensor, chunk, corner);
    update.statistics_.write(l, number);
  }

 private:
  SCHUSS_INLINE Update(const Launch& l, const TensorRecord& tensor, const void* grad, const TensorStep& step)
      : planes_{tensor.planes[0], tensor.planes[1], tensor.planes[2], tensor.planes[3], tensor.planes[4]},
        average_{tensor.average},
        grad_{const_cast<void*>(grad)},
        line_factors_{l.line_factors},
        coefficients_(step.coefficients.get<typename Rule::Coefficients>()),
        grad_scale_(step.grad_scale),
        grad_limit_(step.grad_limit),
        noise_(formats::Noise::of(step.noise_key)),
        averaging_(step.averaging),
        active_(step.active) {}

  [[nodiscard]] SCHUSS_INLINE bool is_aligned(i64 offset) const {
    return Stored<GradCodec, kRun>::is_aligned(grad_, offset) &&
           Stored<CodecOf<0>, kRun>::is_aligned(planes_[0], offset) &&
           Stored<CodecOf<1>, kRun>::is_aligned(planes_[1], offset) &&
           Stored<CodecOf<2>, kRun>::is_aligned(planes_[2], offset) &&
           Stored<CodecOf<3>, kRun>::is_aligned(planes_[3], offset) &&
           Stored<CodecOf<4>, kRun>::is_aligned(planes_[4], offset) &&
           (!kAverages || Stored<formats::Fp32, kRun>::is_aligned(average_, offset));
  }

  /// Returns false, and does nothing, unless all tiles are whole and aligned.
  SCHUSS_INLINE bool run_whole_tiles(const TensorRecord& tensor, const Chunk& chunk, const Tile& corner) {
    if constexpr (kHasWholeLoop) {
      if (!chunk.is_run_of_tiles(tensor) || !is_aligned(corner.offset)) return false;
      Tile tile = corner.after(warp_number());
      for (int left = int(chunk.rows * chunk.columns / formats::kBlock) - warp_number(); left > 0;
           left -= kWarps, tile = tile.after(kWarps)) {
        run_tile<true>(tile, formats::kBlock);
      }
    }
    return kHasWholeLoop;
  }

  SCHUSS_INLINE void run_any_tiles(const Launch& l, const Job& job, const TensorRecord& tensor,
                                   const Chunk& chunk, const Tile& corner) {
    const Tile below = Tile::at(tensor, chunk.matrix, chunk.row + 1, chunk.column);
    const int columns = int(chunk.columns);
    const u32 per_row = u32(ceil_div(columns, formats::kBlock));
    const u32 tiles = per_row * u32(chunk.rows);
    for (u32 t = warp_number(); t < tiles; t += kWarps) {
      const u32 row = t / per_row;
      const u32 column = t % per_row * formats::kBlock;
      const Tile tile = {.offset = corner.offset + row * (below.offset - corner.offset) + column,
                         .block = corner.block + row * (below.block - corner.block) + t % per_row,
                         .row_line = corner.row_line + row,
                         .column_line = corner.column_line + column,
                         .position = corner.position + row * (below.position - corner.position) + column};
      const float row_sum = run_tile<false>(tile, columns - int(column));
      if constexpr (kLineSums) {
        const float sum = across_warp(row_sum, [](float a, float b) { return a + b; });
        if (lane_number() == 0)
          l.line_partials[job.row_partial(chunk.matrix, chunk.row + row, chunk.strip)] = sum;
      }
    }
    if constexpr (kLineSums) {
      write_column_sums(l.line_partials + job.column_partial(chunk.matrix, chunk.column, chunk.band),
                        columns);
    }
  }

  /// Returns this thread's part of the row's sum.
  template <bool kWhole>
  SCHUSS_INLINE float run_tile(const Tile& tile, int count) {
    Stored<CodecOf<0>, kRun, kWhole> stored0;
    Stored<CodecOf<1>, kRun, kWhole> stored1;
    Stored<CodecOf<2>, kRun, kWhole> stored2;
    Stored<CodecOf<3>, kRun, kWhole> stored3;
    Stored<CodecOf<4>, kRun, kWhole> stored4;
    const auto each_plane = [&](u32 mask, auto visit) {
      if ((mask & 1) != 0) visit(stored0, 0);
      if ((mask & 2) != 0) visit(stored1, 1);
      if ((mask & 4) != 0) visit(stored2, 2);
      if ((mask & 8) != 0) visit(stored3, 3);
      if ((mask & 16) != 0) visit(stored4, 4);
    };
    Stored<GradCodec, kRun, kWhole> grad;
    Stored<formats::Fp32, kRun> column_factors;
    Stored<formats::Fp32, kRun, kWhole> average;
    if constexpr (kAverages) average.load(average_, tile, count);
    if constexpr (kGrad) grad.load(grad_, tile, count);
    each_plane(kReads, [&](auto& stored, int p) { stored.load(planes_[p], tile, count); });
    if constexpr (kLineFactors) column_factors.load(line_factors_, {.offset = tile.column_line}, count);
    const float row_factor = kLineFactors ? static_cast<const float*>(line_factors_.words)[tile.row_line] : 0;

    float values[kPlanes][kItems], averages[kItems];
    const u32 counter = noise_.counter(tile.position + u32(place<kRun>(0)));
    u32 noise[kItems];
    float sums[rules::kMaxSums] = {};
    float row_sum = 0;
    SCHUSS_UNROLL
    for (int j = 0; j < kItems; ++j) {
      const bool valid = kWhole || place<kRun>(j) < count;
      rules::Element<float> e = {.row = row_factor};
      const auto value = [&](int p) -> float& { return p == 0 ? e.weight : e.state[p - 1]; };
      each_plane(kReads, [&](auto& stored, int p) { value(p) = stored.decode(j); });
      if (valid)
        each_plane(kSummarise, [&](auto&, int p) { statistics_.summarise(column::of_plane(p), value(p)); });
      if constexpr (kGrad) e.grad = lane::clamp(grad_scale_ * grad.decode(j), grad_limit_);
      if constexpr (kLineFactors) e.column = column_factors.decode(j);

      Pass::run(e, coefficients_);
      if constexpr (kKey.is_dry_run()) modifiers::gather_sums(kKey.modifiers, e);
      if constexpr ((kWrites & rules::kWeight) != 0) {
        const float weight = modifiers::new_weight(kKey.modifiers, e, factors_);
        if (kKey.has_update_norm() && valid)
          statistics_.add_square(column::kUpdateSquares, modifiers::update(kKey.modifiers, e, factors_));
        if constexpr (kAverages) averages[j] = averaging_(average.decode(j), e.weight, weight);
        e.weight = weight;
      }

      each_plane(kWrites, [&](auto&, int p) { values[p][j] = value(p); });
      noise[j] = formats::Noise::from_counter(counter + noise_.stride * u32(place<kRun>(j) - place<kRun>(0)));
      if (!valid) continue;
      SCHUSS_UNROLL
      for (int s = 0; s < kSums; ++s) sums[s] += e.sum[s];
      row_sum += e.line;
      column_sums_[j] += e.line;
    }
    SCHUSS_UNROLL
    for (int s = 0; s < kSums; ++s) statistics_.add(column::kRuleSums + s, sums[s]);
    if (kSummarise == 0 || active_) {
      each_plane(kWrites,
                 [&](auto& stored, int p) { stored.store(planes_[p], tile, count, values[p], noise); });
      if constexpr (kAverages) average.store(average_, tile, count, averages, noise);
    }
    return row_sum;
  }

  /// A chunk with column sums is one tile wide, so each thread has kept to the same columns.
  SCHUSS_INLINE void write_column_sums(float* out, int count) const {
    static_assert(kThreads == formats::kBlock);
    __shared__ float by_warp[kWarps][formats::kBlock];
    SCHUSS_UNROLL
    for (int j = 0; j < kItems; ++j) by_warp[warp_number()][place<kRun>(j)] = column_sums_[j];
    __syncthreads();
    float sum = 0;
    for (const auto& row : by_warp) sum += row[threadIdx.x];
    if (int(threadIdx.x) < count) out[threadIdx.x] = sum;
  }

  const Plane planes_[kPlanes], average_, grad_, line_factors_;
  const typename Rule::Coefficients coefficients_;
  const float grad_scale_, grad_limit_;
  const formats::Noise noise_;
  const modifiers::Averaging averaging_;
  modifiers::Factors factors_;
  const bool active_;
  Statistics<kKey.columns()> statistics_;
  float column_sums_[kItems] = {};
};

template <KernelKey kKey>
SCHUSS_INLINE void sweep(const Launch& l) {
  if constexpr (kKey.measure) {
    measure<kKey>(l);
  } else {
    Update<kKey>::run(l);
  }
}

/// A block that knows the users' rules with these numbers.
template <int... kIds>
struct StageTeam : BlockTeam {
  template <RuleCall kCall>
  SCHUSS_INLINE void call_user_rule([[maybe_unused]] const Launch& l, [[maybe_unused]] i32 group,
                                    [[maybe_unused]] const TensorRecord* t) {
    ((l.groups[group].rule == kIds
          ? call_rule<typename rules::Numbered<kIds>::Type, kCall>(l, group, t, *this)
          : void()),
     ...);
  }
};

template <int... kIds>
SCHUSS_INLINE void stage(const Launch& l, int which) {
  StageTeam<kIds...> team;
  run_stage(Stage(which), l, blockIdx.x, team);
}

}  // namespace schuss::cuda
