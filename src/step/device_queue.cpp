#include "step/device_queue.h"

#include <bit>
#include <cstring>

namespace schuss {
namespace {

/// Appends items to the image of a table, and returns where they start.
template <class T>
std::size_t append(std::vector<char>& image, std::span<const T> items) {
  static_assert(sizeof(T) % 8 == 0);
  const std::size_t start = image.size();
  const auto* bytes = reinterpret_cast<const char*>(items.data());
  image.insert(image.end(), bytes, bytes + items.size_bytes());
  return start;
}

}  // namespace

DeviceQueue::DeviceQueue(Device device, Allocator& allocator)
    : device_(device),
      allocator_(allocator),
      backend_(device.kind == Device::cpu ? make_cpu_backend() : make_cuda_backend(device.index)) {}

void DeviceQueue::reserve(Buffer& buffer, std::size_t bytes) {
  if (bytes > buffer.bytes) buffer = {allocator_.scratch(bytes, device_), bytes};
}

void DeviceQueue::begin(const StepTables& tables, std::vector<TensorRecord> records) {
  tables_ = tables;
  records_ = std::move(records);
  jobs_.clear();
  commands_.clear();
  first_jobs_.clear();

  // Sharded tensors come first: only they are the same on every rank, and only their sums are gathered.
  i64 lines = 0;
  for (const bool sharded : {true, false}) {
    for (TensorRecord& t : records_) {
      if (t.line_state[0] == nullptr || (t.sharded_over != 0) != sharded) continue;
      t.lines = lines;
      lines += t.whole.lines();
    }
    if (sharded) sharded_lines_ = lines;
  }
  reserve(line_factors_, lines * sizeof(float));

  Workspace& work = workspace();
  const std::size_t bytes = sizeof(Report) + tables.groups.size() * sizeof(GroupStep) +
                            tables.ids * (sizeof(TensorStep) + column::kCount * sizeof(double)) +
                            lines * sizeof(double);
  std::vector<char> earlier_parts;
  if (tables.step.kind == StepRecord::kNextPart && bytes > work.buffer.bytes) {
    earlier_parts.resize(work.buffer.bytes);
    backend_->download(earlier_parts.data(), work.buffer.data(), earlier_parts.size());
  }
  reserve(work.buffer, bytes);
  if (!earlier_parts.empty())
    backend_->upload(work.buffer.data(), earlier_parts.data(), earlier_parts.size());
  work.groups = tables.groups.size();
  work.ids = tables.ids;
}

DeviceQueue::Jobs DeviceQueue::sweep(const KernelKey& variant, std::span<const i32> tensors, bool line_sums) {
  Jobs jobs = {jobs_.size(), tensors.size(), 0, 0};
  for (const i32 index : tensors) {
    const TensorRecord& t = records_[index];
    Job job = {.extents = variant.measure ? Extents{1, 1, t.local.elements()} : t.local,
               .first_chunk = jobs.chunks,
               .line_partials = jobs.line_partials,
               .tensor = index};
    backend_->cut(job, variant);
    if (t.has_grad || !tables_.step.needs_grad)
      job.chunks = job.extents.matrices * job.bands() * job.strips();
    jobs.chunks += job.chunks;
    if (line_sums) jobs.line_partials = job.column_partial(0, 0, job.bands());
    jobs_.push_back(job);
  }
  const u32 columns = variant.columns();
  partial_bytes_ =
      greater<std::size_t>(partial_bytes_, jobs.chunks * std::popcount(columns) * sizeof(double));
  line_partial_bytes_ = greater<std::size_t>(line_partial_bytes_, jobs.line_partials * sizeof(float));

  if (jobs.chunks > 0) {
    stage(Stage::kDecide, jobs).columns = columns;
    commands_.back().is_sweep = true;
    commands_.back().variant = variant;
  }
  if (columns != 0) {
    stage(Stage::kFold, jobs).columns = columns;
    commands_.back().teams *= std::popcount(columns);
  }
  if (line_sums) {
    stage(Stage::kFoldLines, jobs);
    commands_.back().teams *= kLineTeams;
  }
  return jobs;
}

DeviceQueue::Jobs DeviceQueue::list(std::span<const i32> tensors) {
  for (const i32 index : tensors) jobs_.push_back({.tensor = index});
  return {jobs_.size() - tensors.size(), tensors.size(), 0, 0};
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
  reserve(gathered_, ranks.size() * count * sizeof(double));
  ranks.all_gather({own, {count}, DType::float64, device_},
                   {gathered_.data(), {ranks.size() * count}, DType::float64, device_});
}

void DeviceQueue::gather_sums(Collective& ranks, u32 columns, bool line_sums) {
  const auto ids = i64(tables_.ids);
  const int end_column = line_sums ? column::kCount : std::bit_width(columns);
  const i64 first = lesser(std::countr_zero(columns), end_column) * ids;
  gather(ranks, workspace().sums() + first, end_column * ids + (line_sums ? sharded_lines_ : 0) - first);
  gathered_first_ = first;
}

void DeviceQueue::gather_totals(Collective& ranks) {
  gather(ranks, &workspace().report()->totals, sizeof(Totals) / sizeof(double));
}

void DeviceQueue::submit() {
  if (commands_.empty()) return;
  image_.clear();
  append<StepRecord>(image_, {&tables_.step, 1});
  const std::size_t groups = append<GroupRecord>(image_, tables_.groups);
  const std::size_t schedules = append<ScheduleNode>(image_, tables_.schedules);
  const std::size_t tensors = append<TensorRecord>(image_, records_);
  const std::size_t jobs = append<Job>(image_, jobs_);
  reserve(partials_, partial_bytes_);
  reserve(line_partials_, line_partial_bytes_);
  const char* table = image_.data();
  if (device_.kind != Device::cpu) {
    reserve(table_, image_.size());
    backend_->upload(table_.data(), image_.data(), image_.size());
    table = table_.data();
  }

  const Workspace& work = workspace();
  for (std::size_t i = 0; i < commands_.size(); ++i) {
    Launch& l = commands_[i].launch;
    l.step = reinterpret_cast<const StepRecord*>(table);
    l.groups = reinterpret_cast<const GroupRecord*>(table + groups);
    l.schedules = reinterpret_cast<const ScheduleNode*>(table + schedules);
    l.tensors = reinterpret_cast<const TensorRecord*>(table + tensors);
    l.jobs = reinterpret_cast<const Job*>(table + jobs) + first_jobs_[i];
    l.progress = reinterpret_cast<Progress*>(ledger_.data());
    l.counters = reinterpret_cast<Counters*>(l.progress + 1);
    l.notice = backend_->notice();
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
  if (backend_->capturing()) {
    captured_.insert(captured_.end(), {ledger_.memory, table_.memory, partials_.memory, line_partials_.memory,
                                       line_factors_.memory, gathered_.memory, work.buffer.memory});
  }
  const std::vector<Command> commands = std::move(commands_);
  commands_.clear();
  first_jobs_.clear();
  backend_->run(commands);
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

std::vector<TensorStep> DeviceQueue::tensor_steps() {
  std::vector<TensorStep> steps(workspaces_[0].ids);
  backend_->download(steps.data(), workspaces_[0].tensor_steps(), std::span(steps).size_bytes());
  return steps;
}

Results DeviceQueue::results() {
  const Workspace& work = workspaces_[0];
  Results r = {.groups = std::vector<GroupStep>(work.groups),
               .tensors = tensor_steps(),
               .sums = std::vector<double>(column::kCount * work.ids)};
  backend_->download(&r.report, work.report(), sizeof r.report);
  backend_->download(r.groups.data(), work.group_steps(), std::span(r.groups).size_bytes());
  backend_->download(r.sums.data(), work.sums(), std::span(r.sums).size_bytes());
  return r;
}

Ledger DeviceQueue::ledger() {
  Ledger copy = {.counters = std::vector<Counters>(ledger_groups_)};
  backend_->download(&copy.progress, ledger_.data(), sizeof(Progress));
  backend_->download(copy.counters.data(), ledger_.data() + sizeof(Progress),
                     std::span(copy.counters).size_bytes());
  return copy;
}

void DeviceQueue::set_ledger(const Ledger& ledger) {
  std::vector<char> image;
  append<Progress>(image, {&ledger.progress, 1});
  append<Counters>(image, ledger.counters);
  if (image.size() > ledger_.bytes) {
    // A captured graph keeps this address, so there is room for groups that are added later.
    constexpr std::size_t kSpareGroups = 1024;
    if (!captured_.empty()) {
      throw Error("at most " + std::to_string(kSpareGroups) +
                  " groups can be added to an optimizer whose step is in a CUDA graph. Make a new optimizer "
                  "with all groups.");
    }
    reserve(ledger_, image.size() + (device_.kind == Device::cpu ? 0 : kSpareGroups * sizeof(Counters)));
  }
  backend_->upload(ledger_.data(), image.data(), image.size());
  ledger_groups_ = ledger.counters.size();
}

float* DeviceQueue::loss_scale() const {
  return &reinterpret_cast<Progress*>(ledger_.data())->loss_scale.scale;
}

}  // namespace schuss
