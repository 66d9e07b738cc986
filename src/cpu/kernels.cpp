/// The CPU sweeps, built once per instruction set under the name SCHUSS_SWEEP.
///
/// A tile is decoded into fp32 in L1, run through the rule, and encoded again, so the code grows as rules
/// plus formats and not as their product. Data that is fp32 already is used where it lies, and the
/// commonest bf16 weights and gradients are decoded inside the rule's loop. int8_pass.h has the loop
/// for 8-bit state.
#include "cpu/kernels.h"

#include "cpu/codec_loops.h"
#include "cpu/modifier_loops.h"
#include "cpu/rule_loops.h"
#include "cpu/summary.h"
#include "decide/modifier_stages.h"
#include "rules/rules.h"

namespace schuss::cpu {
namespace {

/// Over many small tensors each chunk is a job, and the search for it would be a good part of the work.
SCHUSS_INLINE const Job& job_of(const Launch& l, i64 chunk) {
  const bool own = chunk < l.job_count && l.jobs[chunk].first_chunk == chunk && l.jobs[chunk].chunks > 0;
  return own ? l.jobs[chunk] : l.job_of(chunk);
}

void measure(const KernelKey& key, const Launch& l, i64 number) {
  const Job& job = job_of(l, number);
  const Chunk chunk = job.chunk(number);
  TypeList<formats::Fp32, formats::Bf16, formats::Fp16>::at(key.grad, [&]<class Codec>(Codec) {
    const auto* words = static_cast<const typename Codec::Word*>(l.grads[job.tensor]) + chunk.column;
    if (key.summarise == 0) {
      l.partial(column::kGrad, number) = sum_of_squares<Codec>(words, chunk.columns);
      return;
    }
    Summary summary = Summary::empty();
    summary.add<Codec, true>(words, chunk.columns);
    l.partial(column::kZeros, number) = summary.write(l, column::kGrad, number);
  });
}

/// The loop for 8-bit state is the slowest to compile, so the rules that seldom need it keep to the others.
using Int8Rules = TypeList<rules::Sgd, rules::Adam, rules::Lion, rules::SophiaG>;

PassLoops built_in_loops(const KernelKey& key, const TensorStep& step) {
  PassLoops loops;
  rules::All::at(key.rule, [&]<class Rule>(Rule) {
    loops = loops_of<Rule, kDirectLoops | (Int8Rules::kContains<Rule> ? kInt8Loops : 0)>(key, step);
  });
  return loops;
}

/// One chunk of one pass.
class Sweep {
 public:
  Sweep(const KernelKey& key, const RuleModule* module, const Launch& launch, i64 number)
      : key_(key),
        l_(launch),
        number_(number),
        job_(job_of(launch, number)),
        tensor_(launch.tensors[job_.tensor]),
        step_(launch.tensor_steps[tensor_.id]),
        loops_((module != nullptr ? module->loops : built_in_loops)(key, step_)),
        grad_codec_(CodecLoops::of(key.grad)) {
    for (int p = 0; p < kPlanes; ++p) {
      if (has(key_.reads, p)) {
        codecs_[p] = CodecLoops::of(key_.planes[p]);
        noisy_ |= has(key_.writes, p) && codecs_[p].noisy;
      } else if (has(loops_.access.reads | loops_.access.writes, p)) {
        clear(values_[p], kBlock);  // The pass reads it, but nothing comes of that.
      }
      if (has(key_.summarise, p)) summaries_[p] = Summary::empty();
    }
    if (key_.has_update_norm()) update_squares_ = {};
    if (loops_.access.line_factors) clear(columns_, kBlock);
  }

  void run() {
    if (!step_.active && key_.summarise == 0) return;
    Chunk chunk = job_.chunk(number_);
    if (!key_.factored && chunk.is_run_of_tiles(tensor_)) {
      chunk.columns *= chunk.rows;
      chunk.rows = 1;
    }
    if (modify_ != nullptr && step_.active && !key_.is_dry_run())
      factors_ = modifier_factors(l_, tensor_, chunk.matrix);
    const bool line_sums = key_.factored && loops_.access.line_sums && step_.active;
    if (line_sums) clear(column_sums_, ceil_div(chunk.columns, kWidth) * kWidth);
    for (i64 row = chunk.row; row < chunk.row + chunk.rows; ++row) {
      Sum row_sum = {};
      Tile tile = Tile::at(tensor_, chunk.matrix, row, chunk.column);
      for (i64 done = 0; done < chunk.columns; done += kBlock, tile = tile.after(1)) {
        if (loops_.int8 != nullptr) {
          const i64 tiles = loops_.int8(tensor_, l_.grads[job_.tensor], step_, noise_, tile,
                                        (chunk.columns - done) / kBlock);
          tile = tile.after(tiles);
          done += tiles * kBlock;
          if (done == chunk.columns) break;
        }
        const int count = int(lesser<i64>(kBlock, chunk.columns - done));
        run_tile(tile, count);
        if (!line_sums) continue;
        add_terms(line_, count, row_sum);
        for (int i = 0; i < count; i += kWidth) {
          float* sums = column_sums_ + done + i;
          lane::write(sums, lane::read<Floats>(sums) + lane::read<Floats>(line_ + i));
        }
      }
      if (line_sums)
        l_.line_partials[job_.row_partial(chunk.matrix, row, chunk.strip)] = float(row_sum.total());
    }
    if (line_sums) {
      __builtin_memcpy(l_.line_partials + job_.column_partial(chunk.matrix, chunk.column, chunk.band),
                       column_sums_, chunk.columns * sizeof(float));
    }
    for (int s = 0; s < key_.sums; ++s) l_.partial(column::kRuleSums + s, number_) = sums_[s].total();
    if (key_.has_update_norm()) l_.partial(column::kUpdateSquares, number_) = update_squares_.total();
    for (int p = 0; p < kPlanes; ++p) {
      if (has(key_.summarise, p)) summaries_[p].write(l_, column::of_plane(p), number_);
    }
  }

 private:
  SCHUSS_INLINE static void clear(float* values, i64 count) {
    __builtin_memset(values, 0, count * sizeof(float));
  }

  /// The values where they lie if they need no padding, or else a padded copy in `buffer`.
  SCHUSS_INLINE static float* padded(float* values, int count, float* buffer) {
    if (count % kLanes == 0) return values;
    decode<formats::Fp32>({values}, {}, count, buffer);
    return buffer;
  }

  /// The pass leaves its change in a buffer, and the modifiers' loop takes it from there.
  SCHUSS_INLINE void run_modified(Operands& o, const Tile& tile, int count) {
    Modified modified = {.weight = o.planes[0],
                         .grad = static_cast<const float*>(o.grad.words),
                         .change = change_,
                         .terms = {terms_[0], terms_[1], terms_[2]}};
    if ((key_.modifiers & modifiers::kAverage) != 0)
      modified.average = padded(tensor_.average + tile.offset, count, average_);
    o.keep = &modified.keep;
    o.outputs[0] = change_;
    for (int p = 1; p < kPlanes; ++p) o.outputs[p] = key_.is_dry_run() ? values_[p] : o.planes[p];
    loops_.general(o, count, step_);
    modify_(modified, count, step_, factors_);
    if (key_.has_update_norm()) add_squares(change_, count, update_squares_);
    if (modified.average == average_)
      __builtin_memcpy(tensor_.average + tile.offset, average_, count * sizeof(float));
  }

  SCHUSS_INLINE void run_tile(const Tile& tile, int count) {
    const auto fetch = [&](const CodecLoops& codec, formats::Format format, const Plane& plane,
                           float* buffer) {
      if (format == formats::kFp32)
        return padded(static_cast<float*>(plane.words) + tile.offset, count, buffer);
      codec.decode(plane, tile, count, buffer);
      return buffer;
    };
    const bool direct = loops_.direct != nullptr && count == kBlock;
    Operands o = {.columns = columns_, .terms = {terms_[0], terms_[1], terms_[2]}, .line = line_};
    SCHUSS_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      const bool fetched = has(key_.reads, p) && (p > 0 || !direct);
      o.planes[p] = fetched ? fetch(codecs_[p], key_.planes[p], tensor_.planes[p], values_[p]) : values_[p];
      if (has(key_.summarise, p)) summaries_[p].add<formats::Fp32, false>(o.planes[p], count);
    }
    if (!step_.active) return;
    const Plane grad = {const_cast<void*>(l_.grads[job_.tensor])};
    if (direct) {
      o.weight = tensor_.planes[0];
      o.grad = grad;
      o.offset = tile.offset;
    } else {
      o.weight = {o.planes[0]};
      if (loops_.access.grad || (key_.modifiers & modifiers::kCaution) != 0)
        o.grad = {fetch(grad_codec_, key_.grad, grad, grads_)};
    }
    if (key_.factored && loops_.access.line_factors) {
      o.row = l_.line_factors[tile.row_line];
      o.columns = padded(l_.line_factors + tile.column_line, count, columns_);
    }
    if (modify_ != nullptr) {
      run_modified(o, tile, count);
    } else {
      (direct ? loops_.direct : loops_.general)(o, count, step_);
    }
    for (int s = 0; s < key_.sums; ++s) add_terms(terms_[s], count, sums_[s]);
    if (noisy_) draw_noise(noise_, tile.position, drawn_);
    SCHUSS_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      if (has(key_.writes, p) && o.planes[p] == values_[p]) {
        codecs_[p].encode(tensor_.planes[p], tile, count, values_[p], drawn_);
      }
    }
  }

  const KernelKey& key_;
  const Launch& l_;
  const i64 number_;
  const Job& job_;
  const TensorRecord& tensor_;
  const TensorStep& step_;
  const formats::Noise noise_ = formats::Noise::of(step_.noise_key);

  const PassLoops loops_;
  const Modifier modify_ = modifier_for(key_.modifiers);
  modifiers::Factors factors_;
  CodecLoops grad_codec_, codecs_[kPlanes] = {};
  bool noisy_ = false;

  Sum sums_[rules::kMaxSums] = {};
  Sum update_squares_;
  Summary summaries_[kPlanes];
  alignas(64) float values_[kPlanes][kBlock], grads_[kBlock], columns_[kBlock], change_[kBlock],
      average_[kBlock];
  alignas(64) float terms_[rules::kMaxSums][kBlock], line_[kBlock], column_sums_[kMaxStrip];
  alignas(64) u16 drawn_[kBlock];
};

}  // namespace

void SCHUSS_SWEEP(const KernelKey& key, const RuleModule* module, const Launch& launch, i64 chunk) {
  if (key.measure) return measure(key, launch, chunk);
  Sweep(key, module, launch, chunk).run();
}

}  // namespace schuss::cpu
