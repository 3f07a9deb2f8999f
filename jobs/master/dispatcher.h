#pragma once

#include <vector>

#include "control/master/job_service.h"
#include "jobs/master/job_table.h"
#include "jobs/master/task_worker_table.h"

namespace tensorferry {

// The master's side of the data service. Calls only note what they say. Each round then reviews the
// jobs, hands out tasks, stores all of that with one flush, and answers.
class Dispatcher : public JobService {
 public:
  explicit Dispatcher(const WorkerRegistry& registry)
      : registry_(registry), jobs_(datasets_, registry.timeout()), task_workers_(registry) {}

  absl::Status Restore(Journal* journal, const std::vector<Record>& stored, Instant now) override;

#define FERRY_DECLARE(method) \
  absl::StatusOr<v1::method##Response> Answer(const v1::method##Request& request) override;
  FERRY_PROMPT_JOB_METHODS(FERRY_DECLARE)
#undef FERRY_DECLARE
  void Serve(const v1::PullTasksRequest& request, const CallTimes& times,
             const Reply<v1::PullTasksResponse>& reply) override;
  void Serve(const v1::ConsumeJobRequest& request, const CallTimes& times,
             const Reply<v1::ConsumeJobResponse>& reply) override;

  bool has_news() const override { return has_news_; }
  void Dispatch(Instant now) override;
  void Shutdown() override;

 private:
  struct ConsumerCall {
    uint64_t job;
    uint64_t consumer;
    Reply<v1::ConsumeJobResponse> reply;
  };

  void TakeBackFrom(uint64_t incarnation);
  void Schedule(Job& job);
  void Save(Instant now);
  void AnswerConsumers();

  const WorkerRegistry& registry_;
  DatasetTable datasets_;
  JobTable jobs_;
  TaskWorkerTable task_workers_;
  std::vector<ConsumerCall> consumer_calls_;
  bool has_news_ = false;
  bool stopped_ = false;
  Instant last_round_;
  Instant next_full_save_;
  absl::Status storage_;  // While it has failed, nothing is handed out.
};

}  // namespace tensorferry
