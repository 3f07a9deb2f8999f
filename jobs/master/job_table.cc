#include "jobs/master/job_table.h"

#include <algorithm>

#include "absl/time/clock.h"

#include "base/limits.h"
#include "jobs/specs.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxEndedJobs = 100;

// The dataset that a complete batch job has made.
StoredDataset OutputOf(const Job& job) {
  std::vector<bool> skipped(job.turns());
  for (uint32_t index : job.skipped_by_batch()) skipped[index] = true;
  v1::Dataset made;
  made.set_name(job.spec().output().dataset());
  *made.mutable_source() = job.spec().output().source();
  made.set_tasks(std::count(skipped.begin(), skipped.end(), false));
  StoredDataset output = StoredDataset::Begin(made);
  v1::TaskPage page;
  for (uint64_t index = 0; index < job.turns(); ++index) {
    if (!skipped[index]) AppendTask({OutputPathOf(job.info(), index)}, page);
    if (page.starts_size() == kTasksInPage) output.AddPage(std::exchange(page, {}));
  }
  if (!output.has_all_pages()) output.AddPage(std::move(page));
  return output;
}

}  // namespace

absl::Status JobTable::Restore(Journal* journal, const std::vector<Record>& stored) {
  journal_ = journal;
  for (const Record& record : stored) {
    if (record->has_job()) Add(record);
    if (!record->has_progress() && !record->has_skipped()) continue;
    Job* job = Find(record->owner());
    if (job == nullptr) return journal->Damaged("some progress has lost its job");
    job->Restore(*record);
  }
  for (Job& job : jobs_) {
    if (!job.running()) continue;
    const auto dataset = datasets_.Find(job.spec().dataset());
    if (!dataset.ok() || (*dataset)->info().tasks() != job.info().dataset().tasks()) {
      return journal->Damaged("a job has lost its dataset");
    }
    job.set_dataset(*dataset);
  }
  jobs_.sort([](const Job& a, const Job& b) {
    return a.info().submitted_unix_ms() < b.info().submitted_unix_ms();
  });
  return absl::OkStatus();
}

Job& JobTable::Add(const Record& head) {
  return *(by_id_[head->job().id()] = &jobs_.emplace_back(head, heartbeat_timeout_));
}

absl::StatusOr<const Job*> JobTable::Submit(const v1::SubmitJobRequest& request) {
  const v1::JobSpec& spec = request.spec();
  FERRY_RETURN_IF_ERROR(CheckJobSpec(spec));
  if (request.id() == 0) return Invalid("a job needs a random id");
  if (const Job* repeated = Find(request.id())) return repeated;
  if (const absl::StatusOr<Job*> holder = Find(spec.name()); holder.ok() && (*holder)->running()) {
    if ((*holder)->spec().SerializeAsString() == spec.SerializeAsString()) return *holder;
    return absl::AlreadyExistsError("a job of that name is running, with other settings");
  }
  FERRY_ASSIGN_OR_RETURN(const auto dataset, datasets_.Find(spec.dataset()));
  if (spec.has_output()) {
    FERRY_RETURN_IF_ERROR(datasets_.CheckNew(spec.output().dataset()));
    FERRY_RETURN_IF_ERROR(CheckNotOutput(spec.output().dataset()));
  }
  const size_t running = std::count_if(jobs_.begin(), jobs_.end(), std::mem_fn(&Job::running));
  if (running >= kMaxRunningJobs) {
    return Error(absl::StatusCode::kResourceExhausted, "the master has its limit of ",
                 kMaxRunningJobs, " running jobs; cancel some");
  }

  auto head = NewRecord(request.id());
  v1::Job& info = *head->mutable_job();
  info.set_id(request.id());
  *info.mutable_spec() = spec;
  *info.mutable_dataset() = dataset->info();
  // It orders the jobs after a restart, so it must rise even if the clock does not.
  info.set_submitted_unix_ms(
      std::max(absl::ToUnixMillis(absl::Now()),
               jobs_.empty() ? 0 : jobs_.back().info().submitted_unix_ms() + 1));
  FERRY_RETURN_IF_ERROR(WriteAhead(journal_, {.records = {head}}));
  Add(head).set_dataset(dataset);
  return &jobs_.back();
}

absl::StatusOr<const Job*> JobTable::Cancel(const std::string& name) {
  FERRY_ASSIGN_OR_RETURN(Job * job, Find(name));
  if (!job->running()) return job;
  Job ended = *job;
  ended.End(v1::JobProgress::CANCELLED);
  Transaction transaction;
  ended.AddChangesTo(transaction);
  FERRY_RETURN_IF_ERROR(WriteAhead(journal_, transaction));
  ended.OnSaved();
  *job = std::move(ended);
  return job;
}

absl::StatusOr<Job*> JobTable::Find(const std::string& name) {
  for (auto job = jobs_.rbegin(); job != jobs_.rend(); ++job) {
    if (job->spec().name() == name) return &*job;
  }
  return Error(absl::StatusCode::kNotFound, "there is no job ", Quoted(name));
}

Job* JobTable::Find(uint64_t id) {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

absl::Status JobTable::CheckNotInput(const std::string& dataset) const {
  for (const Job& job : jobs_) {
    if (!job.running() || job.spec().dataset() != dataset) continue;
    return Error(absl::StatusCode::kFailedPrecondition, "the job ", Quoted(job.spec().name()),
                 " is reading it; cancel that first");
  }
  return absl::OkStatus();
}

absl::Status JobTable::CheckNotOutput(const std::string& dataset) const {
  for (const Job& job : jobs_) {
    if (!job.running() || !job.spec().has_output() || job.spec().output().dataset() != dataset)
      continue;
    return Error(absl::StatusCode::kAlreadyExists, "the job ", Quoted(job.spec().name()),
                 " is making the dataset ", Quoted(dataset));
  }
  return absl::OkStatus();
}

std::vector<uint64_t> JobTable::OldestEnded() const {
  std::vector<std::pair<int64_t, uint64_t>> ended;
  for (const Job& job : jobs_) {
    if (!job.running()) ended.emplace_back(job.progress().ended_unix_ms(), job.info().id());
  }
  if (ended.size() <= kMaxEndedJobs) return {};
  std::stable_sort(ended.begin(), ended.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<uint64_t> ids(ended.size() - kMaxEndedJobs);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = ended[i].second;
  return ids;
}

absl::Status JobTable::Save(Job::Unsaved from) {
  Transaction transaction{.erased_owners = OldestEnded()};
  std::vector<Job*> changed;
  std::vector<Job> succeeded;
  std::vector<StoredDataset> outputs;
  for (Job& job : jobs_) {
    if (job.running() && job.complete()) {
      if (job.spec().has_output()) outputs.emplace_back(OutputOf(job)).AddTo(transaction);
      succeeded.emplace_back(job).End(v1::JobProgress::SUCCEEDED);
      succeeded.back().AddChangesTo(transaction);
    } else if (job.unsaved() < from) {
      continue;
    } else if (journal_ != nullptr) {
      job.AddChangesTo(transaction);
    }
    changed.push_back(&job);
  }
  if (journal_ != nullptr && !transaction.empty())
    FERRY_RETURN_IF_ERROR(journal_->Write(transaction));

  for (StoredDataset& output : outputs) datasets_.Add(std::move(output));
  for (Job& job : succeeded) {
    Job& place = *Find(job.info().id());
    place = std::move(job);
  }
  for (Job* job : changed) job->OnSaved();
  for (uint64_t id : transaction.erased_owners) {
    by_id_.erase(id);
    jobs_.remove_if([&](const Job& job) { return job.info().id() == id; });
  }
  return absl::OkStatus();
}

}  // namespace tensorferry
