/// The flat tables through which the host describes a step to a back end, and what a device keeps between
/// stages. Every pointer in them is valid on that device.
#pragma once

#include "decide/clock.h"
#include "decide/loss_scale.h"
#include "decide/notice.h"
#include "decide/schedule.h"
#include "decide/spikes.h"
#include "formats/formats.h"
#include "modifiers/modifiers.h"

namespace schuss {

using rules::kPlanes;

/// Room for any rule's Options or Coefficients. It is copied by words, where a GPU would copy it by bytes.
template <int kBytes>
struct alignas(8) Opaque {
  u32 words[kBytes / 4];

  template <class T>
  [[nodiscard]] SCHUSS_INLINE T get() const {
    Words<T> own;
    for (unsigned i = 0; i < sizeof(T) / 4; ++i) own.words[i] = words[i];
    return lane::bit_cast<T>(own);
  }
  template <class T>
  SCHUSS_INLINE void set(const T& value) {
    const auto own = lane::bit_cast<Words<T>>(value);
    for (unsigned i = 0; i < sizeof(T) / 4; ++i) words[i] = own.words[i];
  }

  template <class T>
  struct Words {
    static_assert(sizeof(T) <= kBytes && sizeof(T) % 4 == 0);
    u32 words[sizeof(T) / 4];
  };
};

/// A number that the host knows, or one that only the device does.
struct Scalar {
  double value = 0;
  const void* address = nullptr;
  enum Type : u8 { kFloat32, kBfloat16, kFloat16, kFloat64 } type = kFloat32;

  [[nodiscard]] SCHUSS_INLINE double read() const {
    if (address == nullptr) return value;
    if (type == kFloat64) return *static_cast<const double*>(address);
    if (type == kFloat32) return *static_cast<const float*>(address);
    const formats::Coded<float> coded = {*static_cast<const u16*>(address)};
    return type == kBfloat16 ? formats::Bf16::decode(coded, 0) : formats::Fp16::decode(coded, 0);
  }
};

struct GroupRecord {
  i32 rule = 0;
  bool maximize = false;
  Scalar lr;
  double weight_decay = 0;
  double max_grad_norm = kUnset, max_grad_norm_ratio = kUnset, max_grad_value = kUnset;
  double grad_norm_beta = kUnset;
  double ema_decay = kUnset, hyperball_eps = 1e-8, max_lr = kUnset;
  bool corrects_decay = false;
  u64 seed = 0;
  /// Where each schedule starts in the table of nodes, or -1.
  enum Schedule : u8 { kLr, kWeightDecay, kClip, kMomentum, kBeta2, kSchedules };
  i32 schedules[kSchedules] = {-1, -1, -1, -1, -1};
  Opaque<96> options = {};
};

/// Elements counted as matrices of rows. A tensor whose structure does not matter is one long row.
struct Extents {
  i64 matrices, rows, columns;

  [[nodiscard]] SCHUSS_INLINE i64 elements() const { return matrices * rows * columns; }
  /// Rows and columns that have a mean. An empty tensor has none, and may have no row state to tell it by.
  [[nodiscard]] SCHUSS_INLINE i64 lines() const { return elements() > 0 ? matrices * (rows + columns) : 0; }
};

struct Plane {
  void* words;
  void* extra;  ///< The codec's second tensor, or its block scales.
};

struct TensorRecord {
  Plane planes[kPlanes];
  float* step;
  float* started;        ///< Only under a rule whose first call does not count as a step.
  float* norm_average;   ///< Only under adaptive clipping.
  float* line_state[2];  ///< Rows and columns of the whole tensor; only if factored.
  float* scalars[rules::kMaxScalars];
  float *average, *average_started;  ///< Only under `ema_decay`.
  float* radii;                      ///< Only under `hyperball`: one for each of `dry_matrices`.
  i64 dry_matrices;                  ///< How many sets of sums a dry run gathers. 0 without one.
  double decay_factor = 1;           ///< On its group's weight decay.
  Extents local, whole, first;
  i64 lines;  ///< Where its row sums, then column sums, start among all line sums; likewise its factors.
  i32 id, group;
  u32 sharded_over;  ///< One bit per mesh axis.
  u8 dimensions;
  bool has_grad;
  bool counted;  ///< In the global norm; false for a copy that another rank counts.
  bool restart;  ///< Its moments are new, so its count starts again.
  bool restart_average;

  /// How many line sums it has room for.
  [[nodiscard]] SCHUSS_INLINE i64 line_count() const {
    return greater(line_state[0] != nullptr ? whole.lines() : 0, modifiers::kSums * dry_matrices);
  }
};

/// A rectangle of one matrix: the unit of work of a CPU thread or a CUDA block.
struct Chunk {
  i64 matrix, band, strip;
  i64 row, rows, column, columns;

  /// Whether its tiles are all whole, and follow each other in memory and in the whole tensor.
  [[nodiscard]] SCHUSS_INLINE bool is_run_of_tiles(const TensorRecord& t) const {
    return columns % formats::kBlock == 0 && (rows == 1 || columns == t.whole.columns);
  }
};

/// One tensor's part in a sweep. Chunks are cut by size alone, so sums do not depend on who runs them.
struct Job {
  Extents extents;
  i64 band_rows, strip_columns;
  i64 first_chunk, chunks;
  i64 line_partials;
  i32 tensor;

  [[nodiscard]] SCHUSS_INLINE i64 bands() const { return ceil_div(extents.rows, band_rows); }
  [[nodiscard]] SCHUSS_INLINE i64 strips() const { return ceil_div(extents.columns, strip_columns); }

  [[nodiscard]] SCHUSS_INLINE Chunk chunk(i64 number) const {
    Chunk c = {.strip = number - first_chunk};
    if (extents.matrices * extents.rows > 1) {
      const i64 band = c.strip / strips();
      c = {.matrix = band / bands(), .band = band % bands(), .strip = c.strip % strips()};
    }
    c.row = c.band * band_rows;
    c.rows = lesser(band_rows, extents.rows - c.row);
    c.column = c.strip * strip_columns;
    c.columns = lesser(strip_columns, extents.columns - c.column);
    return c;
  }

  /// Each strip has a partial sum of every row, and each band of every column.
  [[nodiscard]] SCHUSS_INLINE i64 row_partial(i64 matrix, i64 row, i64 strip) const {
    return line_partials + (strip * extents.matrices + matrix) * extents.rows + row;
  }
  [[nodiscard]] SCHUSS_INLINE i64 column_partial(i64 matrix, i64 column, i64 band) const {
    return row_partial(0, 0, strips()) + (band * extents.matrices + matrix) * extents.columns + column;
  }
};

/// Up to kBlock neighbours in one row: what is decoded, updated and encoded at a time.
struct Tile {
  i64 offset;  ///< Of its first element in memory.
  i64 block;   ///< Of its scale in memory.
  i64 row_line, column_line;
  u32 position;  ///< Of its first element in the whole tensor, as far as rounding noise needs it.

  SCHUSS_INLINE static Tile at(const TensorRecord& t, i64 matrix, i64 row, i64 column) {
    const i64 local_row = matrix * t.local.rows + row;
    const i64 whole_matrix = t.first.matrices + matrix;
    const i64 whole_row = whole_matrix * t.whole.rows + t.first.rows + row;
    const i64 whole_column = t.first.columns + column;
    return {.offset = local_row * t.local.columns + column,
            .block = local_row * ceil_div(t.local.columns, formats::kBlock) + column / formats::kBlock,
            .row_line = t.lines + whole_row,
            .column_line =
                t.lines + t.whole.matrices * t.whole.rows + whole_matrix * t.whole.columns + whole_column,
            .position = u32(whole_row * t.whole.columns + whole_column)};
  }

  /// The one that lies so many tiles further along the row.
  [[nodiscard]] SCHUSS_INLINE Tile after(i64 tiles) const {
    const i64 elements = tiles * formats::kBlock;
    return {offset + elements, block + tiles, row_line, column_line + elements, position + u32(elements)};
  }
};

/// The statistics of a tensor, or of a chunk of one, are a row of doubles with these columns. What one
/// stage gathers is adjacent, so that it crosses ranks in one piece.
namespace column {

/// A summary has four. Least and most are magnitudes, and least is negated so that both combine by maximum.
constexpr int kSquares = 0, kSum = 1, kLeast = 2, kMost = 3;

constexpr int kPresent = 0;
constexpr int kGrad = 1;
constexpr int kZeros = 5;
constexpr int kUpdateSquares = 6;
SCHUSS_INLINE constexpr int of_plane(int plane) { return 7 + 4 * plane; }
constexpr int kRuleSums = of_plane(kPlanes);
constexpr int kCount = kRuleSums + rules::kMaxSums;
static_assert(kCount <= 32, "a set of columns is a u32");

SCHUSS_INLINE constexpr bool is_maximum(int column) {
  if (column < kZeros) return column >= kGrad + kLeast;
  return column >= of_plane(0) && column < kRuleSums && (column - of_plane(0)) % 4 >= kLeast;
}
SCHUSS_INLINE constexpr double neutral(int column) { return is_maximum(column) ? -kHuge : 0; }
SCHUSS_INLINE constexpr double combine(int column, double a, double b) {
  return is_maximum(column) ? greater(a, b) : a + b;
}

}  // namespace column

/// What `decide` tells the update sweep about one tensor.
struct alignas(8) TensorStep {
  float grad_scale;  ///< Unscales, clips and negates in one multiplication.
  float grad_limit;
  u32 noise_key;
  float norm_average;
  float count;
  modifiers::Averaging averaging;
  bool active;
  Opaque<128> coefficients;  ///< Last, since most rules touch only their start.
};

struct GroupStep {
  double lr, weight_decay, clip_factor, max_grad_norm_ratio;
  double momentum, beta2;  ///< kUnset without a schedule.
};

/// The gradients of all tensors on a device, or later on all devices and ranks.
struct Totals {
  double squares, zeros;
  double nonfinite;  ///< How many tensors.
  double rise;       ///< That of the first suspect on this device, should the step be skipped.

  SCHUSS_INLINE void add(const Totals& other) {
    squares += other.squares;
    zeros += other.zeros;
    nonfinite += other.nonfinite;
  }
};

/// What a rule with kGlobalSums has gathered on a device, or later on all devices and ranks.
struct RuleSums {
  double values[rules::kMaxSums];

  SCHUSS_INLINE void add(const RuleSums& other) {
    for (int i = 0; i < rules::kMaxSums; ++i) values[i] += other.values[i];
  }
};

struct Report {
  Totals totals;
  Clock clock;
  double loss_scale;
  i64 skips;                                  ///< In the whole run, with this step.
  double squares, zeros, clipped, clippable;  ///< Added up over the parts of a step.
  RuleSums rule_sums;
  SkipNotice notice;
  Skip skip;
  bool has_new_notice;
};

/// What outlives a step, apart from the parameters' own state.
struct Progress {
  Clock clock;
  i64 skips;
  i64 notices;  ///< Posted by this optimizer, whatever it has loaded since.
  LossScale loss_scale;
  History losses, norms;
};

struct Counters {
  double values[rules::kMaxCounters];
};

/// What holds for a whole step.
struct StepRecord {
  /// A step may come in parts, each with some of the tensors. An operation is any pass but a step's.
  enum Kind : u8 { kWhole, kFirstPart, kNextPart, kOperation } kind = kWhole;
  bool measured = false, metrics = false, skip_nonfinite = false;
  bool totalled = false;  ///< Report::totals is filled in already.
  bool has_loss = false;
  bool needs_grad = true;
  u16 devices = 1;
  i32 global_group = -1;  ///< The first group whose rule has kGlobalSums, if any.
  double skip_sigma = kUnset;
  i64 skip_window = 0;
  i64 tokens = 0;
  Scalar loss;
  Scalar grad_scale = {1}, found_inf;  ///< From the host's loss scaler.
  LossScaleOptions loss_scale;

  [[nodiscard]] SCHUSS_INLINE bool in_parts() const { return kind == kFirstPart || kind == kNextPart; }
};

/// Takes back what a matrix rule has written, unless the tensor's step is applied and `norm` is positive and
/// finite. The host cannot know either without waiting.
struct Undo {
  static constexpr i64 kChunk = 1 << 16;  ///< Elements per team.

  float* out;
  const float* previous;  ///< Null for zeros.
  const float* norm;      ///< May be null.
  i64 elements, id;
};

/// Converts a matrix rule's moment to fp32, or back.
struct Recode {
  float* values;
  void* words;
  u32* scales;  ///< Null for bf16.
  i64 columns;
  u32 noise_key;
  bool has_sign, encodes;
};

/// Teams per job in the stages that fold lines and matrices.
constexpr int kLineTeams = 16;

/// The one argument of every kernel.
struct Launch {
  const StepRecord* step;
  const GroupRecord* groups;
  const ScheduleNode* schedules;
  const TensorRecord* tensors;
  const void* const* grads;  ///< Beside `tensors`, since their addresses alone change at most steps.
  const Job* jobs;

  Progress* progress;
  Counters* counters;
  double* usual_norms;  ///< By id, the running average of the gradient's norm.
  volatile Notices* notices;

  Report* report;
  GroupStep* group_steps;
  TensorStep* tensor_steps;  ///< By id.
  double* sums;              ///< Column after column, by id; then the line sums.
  float* line_factors;
  double* partials;  ///< Column after column, for those in `columns`, by chunk.
  float* line_partials;
  const double* gathered;  ///< From each rank in turn, `gathered_count` doubles.

  i64 ids, chunks, gathered_first, gathered_count;
  i32 group_count, tensor_count, job_count;
  i32 pass, axis, ranks;
  u32 columns;
  bool line_sums;
  Undo undo;
  Recode recode;

  [[nodiscard]] SCHUSS_INLINE double& sum(int column, i64 id) const { return sums[column * ids + id]; }
  [[nodiscard]] SCHUSS_INLINE double* line_totals() const { return sums + column::kCount * ids; }
  [[nodiscard]] SCHUSS_INLINE double* dry_sums(const TensorRecord& t, i64 matrix) const {
    return line_totals() + t.lines + modifiers::kSums * matrix;
  }

  [[nodiscard]] SCHUSS_INLINE double& partial(int column, i64 chunk) const {
    return partials[count_bits(columns & ((1U << column) - 1)) * chunks + chunk];
  }

  /// The last job that starts at or before the chunk, which passes over jobs without chunks.
  [[nodiscard]] SCHUSS_INLINE const Job& job_of(i64 chunk) const {
    i32 low = 0;
    for (i32 high = job_count; high - low > 1;) {
      const i32 middle = low + (high - low) / 2;
      (jobs[middle].first_chunk <= chunk ? low : high) = middle;
    }
    return jobs[low];
  }
};

}  // namespace schuss
