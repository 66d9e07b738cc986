#include "step/device_queue.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace schuss {
namespace {

template <class T>
std::span<const std::byte> bytes_of(const T* items, std::size_t count) {
  static_assert(sizeof(T) % 8 == 0);
  return std::as_bytes(std::span(items, count));
}

template <class T>
std::span<const std::byte> bytes_of(const std::vector<T>& items) {
  return bytes_of(items.data(), items.size());
}

}  // namespace

DeviceQueue& DeviceQueues::operator[](Device device) {
  const auto found = std::ranges::find(all, device, &DeviceQueue::device);
  return found != all.end() ? *found : all.emplace_back(device, allocator);
}

DeviceQueue::DeviceQueue(Device device, Allocator& allocator)
    : device_(device),
      allocator_(allocator),
      backend_(device.kind == Device::cpu ? make_cpu_backend() : make_cuda_backend(device.index)) {}

void DeviceQueue::reserve(Buffer& buffer, std::size_t bytes) {
  if (bytes <= buffer.bytes) return;
  buffer = {allocator_.scratch(bytes, device_), bytes};
  if (&buffer == &table_) uploaded_.clear();
}

void DeviceQueue::cut(const Extents& extents, std::span<const KernelKey> sweeps, TensorJobs& out) {
  out.by_sweep.clear();
  out.partials = out.line_partials = 0;
  for (const KernelKey& key : sweeps) {
    Job& job = out.by_sweep.emplace_back(Job{key.measure ? Extents{1, 1, extents.elements()} : extents});
    backend_->cut(job, key);
    job.chunks = job.extents.matrices * job.bands() * job.strips();
    out.partials = greater(out.partials, job.chunks * std::popcount(key.columns()));
    if (key.factored) out.line_partials = greater(out.line_partials, job.column_partial(0, 0, job.bands()));
    (key.measure ? measured_columns_ : swept_columns_) |= key.columns();
  }
}

void DeviceQueue::begin(StepTables tables) {
  tables_ = std::move(tables);
  grads_.clear();
  records_.clear();
  jobs_.clear();
  commands_.clear();
  first_jobs_.clear();
  needs_ = {};
}

i32 DeviceQueue::add(const TensorRecord& record, const void* grad, TensorJobs& jobs) {
  const auto index = i32(records_.size());
  records_.push_back(record);
  grads_.push_back(grad);
  for (Job& job : jobs.by_sweep) job.tensor = index;
  needs_.jobs += std::ssize(jobs.by_sweep) + 1;  // A sharded step lists the measured tensors again.
  needs_.partials += jobs.partials;
  needs_.line_partials += jobs.line_partials;
  return index;
}

void DeviceQueue::allocate(int sum_ranks, int total_ranks) {
  // Sharded tensors come first: only they are the same on every rank, and only their sums are gathered.
  i64 lines = 0;
  for (const bool sharded : {true, false}) {
    for (TensorRecord& t : records_) {
      if (t.line_count() == 0 || (t.sharded_over != 0) != sharded) continue;
      t.lines = lines;
      lines += t.line_count();
    }
    if (sharded) sharded_lines_ = lines;
  }
  reserve(line_factors_, lines * sizeof(float));
  reserve(partials_, needs_.partials * sizeof(double));
  reserve(line_partials_, needs_.line_partials * sizeof(float));
  const i64 sums = greater(sums_to_gather(measured_columns_ | 1U << column::kPresent, false).second,
                           sums_to_gather(swept_columns_, lines > 0).second);
  reserve(gathered_, greater<std::size_t>(sum_ranks * sums * sizeof(double), total_ranks * sizeof(Totals)));
  std::size_t table_bytes = needs_.jobs * sizeof(Job);
  for (const std::span<const std::byte> section : sections()) table_bytes += section.size();
  if (device_.kind != Device::cpu) reserve(table_, table_bytes);

  if (tables_.step.skip_nonfinite && usual_norms_.bytes < tables_.ids * sizeof(double)) {
    const std::vector<double> unknown(tables_.ids);
    reserve(usual_norms_, bytes_of(unknown).size());
    backend_->upload(usual_norms_.data(), unknown.data(), usual_norms_.bytes);
  }

  Workspace& work = workspace();
  const std::size_t bytes = sizeof(Report) + tables_.groups.size() * sizeof(GroupStep) +
                            tables_.ids * (sizeof(TensorStep) + column::kCount * sizeof(double)) +
                            lines * sizeof(double);
  std::vector<char> earlier_parts;
  if (tables_.step.kind == StepRecord::kNextPart && bytes > work.buffer.bytes) {
    earlier_parts.resize(work.buffer.bytes);
    backend_->download(earlier_parts.data(), work.buffer.data(), earlier_parts.size());
  }
  reserve(work.buffer, bytes);
  if (!earlier_parts.empty())
    backend_->upload(work.buffer.data(), earlier_parts.data(), earlier_parts.size());
  work.groups = tables_.groups.size();
  work.ids = tables_.ids;
}

DeviceQueue::Jobs DeviceQueue::list(std::span<const Job* const> jobs, bool line_sums) {
  Jobs listed = {jobs_.size(), jobs.size(), 0};
  i64 line_partials = 0;
  for (const Job* cut : jobs) {
    Job& job = jobs_.emplace_back(*cut);
    if (tables_.step.needs_grad && grads_[job.tensor] == nullptr) job.chunks = 0;
    job.first_chunk = std::exchange(listed.chunks, listed.chunks + job.chunks);
    job.line_partials = line_partials;
    if (line_sums) line_partials = job.column_partial(0, 0, job.bands());
  }
  return listed;
}

DeviceQueue::Jobs DeviceQueue::sweep(const KernelKey& key, std::span<const Job* const> jobs, bool line_sums) {
  const Jobs listed = list(jobs, line_sums);
  const u32 columns = key.columns();
  if (listed.chunks > 0) {
    stage(Stage::kDecide, listed).columns = columns;
    commands_.back().is_sweep = true;
    commands_.back().key = key;
  }
  if (key.is_dry_run()) {
    stage(Stage::kFoldMatrices, listed).columns = columns;
    commands_.back().teams *= kLineTeams;
    return listed;
  }
  if (columns != 0) {
    stage(Stage::kFold, listed).columns = columns;
    commands_.back().teams *= std::popcount(columns);
  }
  if (line_sums) {
    stage(Stage::kFoldLines, listed);
    commands_.back().teams *= kLineTeams;
  }
  return listed;
}

Launch& DeviceQueue::stage(Stage stage, const Jobs& jobs) {
  first_jobs_.push_back(jobs.first);
  commands_.push_back({.stage = stage,
                       .teams = greater<i64>(1, i64(jobs.count)),
                       .launch = {.chunks = jobs.chunks, .job_count = i32(jobs.count)}});
  return commands_.back().launch;
}

void DeviceQueue::gather(Collective& ranks, void* own, i64 count) {
  submit();
  gathered_count_ = count;
  ranks.all_gather({own, {count}, DType::float64, device_},
                   {gathered_.data(), {ranks.size() * count}, DType::float64, device_});
}

std::pair<i64, i64> DeviceQueue::sums_to_gather(u32 columns, bool line_sums) const {
  const auto ids = i64(tables_.ids);
  const int end_column = line_sums ? column::kCount : std::bit_width(columns);
  const i64 first = lesser(std::countr_zero(columns), end_column) * ids;
  return {first, end_column * ids + (line_sums ? sharded_lines_ : 0) - first};
}

void DeviceQueue::gather_sums(Collective& ranks, u32 columns, bool line_sums) {
  const auto [first, count] = sums_to_gather(columns, line_sums);
  gather(ranks, workspace().sums() + first, count);
  gathered_first_ = first;
}

void DeviceQueue::gather_totals(Collective& ranks) {
  gather(ranks, &workspace().report()->totals, sizeof(Totals) / sizeof(double));
}

void DeviceQueue::gather_rule_sums(Collective& ranks) {
  static_assert(sizeof(RuleSums) <= sizeof(Totals), "allocate() makes room for the totals");
  gather(ranks, &workspace().report()->rule_sums, rules::kMaxSums);
}

DeviceQueue::Sections DeviceQueue::sections() const {
  return {bytes_of(&tables_.step, 1), bytes_of(tables_.groups), bytes_of(tables_.schedules),
          bytes_of(grads_),           bytes_of(records_),       bytes_of(jobs_)};
}

void DeviceQueue::upload(Sections& sections) {
  // Changes are found by the piece. Those with less than a gap between them are worth one copy.
  constexpr std::size_t kPiece = 512;
  constexpr std::size_t kGap = 16 << 10;
  std::vector<std::byte> image = std::exchange(uploaded_, {});
  // A graph uploads its own tables at each replay, unseen.
  const std::size_t known = captured_.empty() ? image.size() : 0;
  image.resize(table_.bytes);
  std::size_t at = 0;
  std::size_t first = 0;
  std::size_t end = 0;
  const auto flush = [&] {
    if (first < end) backend_->upload(table_.data() + first, image.data() + first, end - first);
  };
  for (std::span<const std::byte>& section : sections) {
    for (std::size_t done = 0; done < section.size(); done += kPiece) {
      const std::size_t start = at + done;
      const std::size_t bytes = lesser(kPiece, section.size() - done);
      if (start + bytes <= known && std::memcmp(&image[start], &section[done], bytes) == 0) continue;
      std::memcpy(&image[start], &section[done], bytes);
      if (first == end || start > end + kGap) {
        flush();
        first = start;
      }
      end = start + bytes;
    }
    section = {reinterpret_cast<const std::byte*>(table_.data()) + at, section.size()};
    at += section.size();
  }
  flush();
  image.resize(greater(known, at));
  uploaded_ = std::move(image);
}

void DeviceQueue::submit() {
  if (commands_.empty()) return;
  const Workspace& work = workspace();
  if (backend_->capturing()) {
    captured_.insert(captured_.end(),
                     {run_values_.memory, table_.memory, partials_.memory, line_partials_.memory,
                      line_factors_.memory, gathered_.memory, usual_norms_.memory, work.buffer.memory});
  }
  Sections tables = sections();
  if (device_.kind != Device::cpu) upload(tables);
  const auto& [step, groups, schedules, grads, tensors, jobs] = tables;
  for (std::size_t i = 0; i < commands_.size(); ++i) {
    Launch& l = commands_[i].launch;
    l.step = reinterpret_cast<const StepRecord*>(step.data());
    l.groups = reinterpret_cast<const GroupRecord*>(groups.data());
    l.schedules = reinterpret_cast<const ScheduleNode*>(schedules.data());
    l.grads = reinterpret_cast<const void* const*>(grads.data());
    l.tensors = reinterpret_cast<const TensorRecord*>(tensors.data());
    l.jobs = reinterpret_cast<const Job*>(jobs.data()) + first_jobs_[i];
    l.progress = progress();
    l.counters = reinterpret_cast<Counters*>(l.progress + 1);
    l.usual_norms = reinterpret_cast<double*>(usual_norms_.data());
    l.notices = backend_->notices();
    l.report = work.report();
    l.group_steps = work.group_steps();
    l.tensor_steps = work.tensor_steps();
    l.sums = work.sums();
    l.line_factors = reinterpret_cast<float*>(line_factors_.data());
    l.partials = reinterpret_cast<double*>(partials_.data());
    l.line_partials = reinterpret_cast<float*>(line_partials_.data());
    l.gathered = reinterpret_cast<const double*>(gathered_.data());
    l.gathered_first = gathered_first_;
    l.gathered_count = gathered_count_;
    l.ids = i64(tables_.ids);
    l.group_count = i32(tables_.groups.size());
    l.tensor_count = i32(records_.size());
  }
  first_jobs_.clear();
  backend_->run(std::exchange(commands_, {}));
}

Totals DeviceQueue::totals() {
  submit();
  Totals totals;
  backend_->download(&totals, &workspace().report()->totals, sizeof totals);
  return totals;
}

void DeviceQueue::set_totals(const Totals& totals) {
  backend_->upload(&workspace().report()->totals, &totals, sizeof totals);
}

RuleSums DeviceQueue::rule_sums() {
  RuleSums sums;
  backend_->download(&sums, &workspace().report()->rule_sums, sizeof sums);
  return sums;
}

void DeviceQueue::set_rule_sums(const RuleSums& sums) {
  backend_->upload(&workspace().report()->rule_sums, &sums, sizeof sums);
}

std::vector<TensorStep> DeviceQueue::tensor_steps() {
  std::vector<TensorStep> steps(workspaces_[0].ids);
  backend_->download(steps.data(), workspaces_[0].tensor_steps(), bytes_of(steps).size());
  return steps;
}

Results DeviceQueue::results() {
  const Workspace& work = workspaces_[0];
  Results r = {.groups = std::vector<GroupStep>(work.groups),
               .tensors = tensor_steps(),
               .sums = std::vector<double>(column::kCount * work.ids)};
  backend_->download(&r.report, work.report(), sizeof r.report);
  backend_->download(r.groups.data(), work.group_steps(), bytes_of(r.groups).size());
  backend_->download(r.sums.data(), work.sums(), bytes_of(r.sums).size());
  return r;
}

RunValues DeviceQueue::run_values() {
  RunValues copy = {.counters = std::vector<Counters>(counted_groups_)};
  backend_->download(&copy.progress, progress(), sizeof(Progress));
  backend_->download(copy.counters.data(), progress() + 1, bytes_of(copy.counters).size());
  return copy;
}

void DeviceQueue::set_run_values(const RunValues& values) {
  const std::size_t counter_bytes = bytes_of(values.counters).size();
  if (const std::size_t bytes = sizeof(Progress) + counter_bytes; bytes > run_values_.bytes) {
    // A captured graph keeps this address, so there is room for groups that are added later.
    constexpr std::size_t kSpareGroups = 1024;
    if (!captured_.empty()) {
      throw Error("at most " + std::to_string(kSpareGroups) +
                  " groups can be added to an optimizer whose step is in a CUDA graph. Make a new optimizer "
                  "with all groups.");
    }
    reserve(run_values_, bytes + (device_.kind == Device::cpu ? 0 : kSpareGroups * sizeof(Counters)));
  }
  backend_->upload(progress(), &values.progress, sizeof(Progress));
  if (counter_bytes > 0) backend_->upload(progress() + 1, values.counters.data(), counter_bytes);
  counted_groups_ = values.counters.size();
}

}  // namespace schuss
