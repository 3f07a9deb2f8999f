#pragma once

#include <vector>

#include "control/master/job_service.h"
#include "jobs/master/job_table.h"
#include "jobs/master/task_worker_table.h"

namespace tensorferry {

// The master's side of datasets and jobs. Workers' and consumers' calls only record what they say.
// Each round (Dispatch) then reviews the jobs, assigns tasks, stores all of that with one flush,
// and answers. The master's server owns it, and calls it under its mutex.
class Dispatcher : public JobService {
 public:
  explicit Dispatcher(const WorkerRegistry& registry)
      : registry_(registry), jobs_(datasets_, registry.timeout()), task_workers_(registry) {}

  absl::Status Restore(Journal* journal, const std::vector<Record>& stored, Instant now) override;

#define FERRY_DECLARE(method) \
  absl::StatusOr<v1::method##Response> Answer(const v1::method##Request& request) override;
  FERRY_PROMPT_JOB_METHODS(FERRY_DECLARE)
#undef FERRY_DECLARE
  void Serve(const v1::PullTasksRequest& request, const RpcContext& rpc,
             const Reply<v1::PullTasksResponse>& reply) override;
  void Serve(const v1::ConsumeJobRequest& request, const RpcContext& rpc,
             const Reply<v1::ConsumeJobResponse>& reply) override;

  bool needs_dispatch() const override { return needs_round_; }
  void Dispatch(Instant now) override;
  void Shutdown() override;

 private:
  struct ConsumerCall {
    uint64_t job;
    uint64_t consumer;
    Reply<v1::ConsumeJobResponse> reply;
  };

  void RequeueTasksOf(uint64_t incarnation);
  void Schedule(Job& job);
  void Save(Instant now);
  void AnswerConsumers();

  const WorkerRegistry& registry_;
  DatasetTable datasets_;
  JobTable jobs_;
  TaskWorkerTable task_workers_;
  std::vector<ConsumerCall> consumer_calls_;
  bool needs_round_ = false;
  bool stopped_ = false;
  Instant last_round_;
  Instant next_full_save_;
  absl::Status storage_status_;  // While this is an error, no tasks are assigned.
};

}  // namespace tensorferry
