#pragma once

#include <filesystem>

#include "tests/cluster/local_cluster.h"
#include "tests/support/jobs.h"

namespace tensorferry {

// The job "j" reads the dataset "d".
class Jobs : public LocalCluster {
 protected:
  ~Jobs() override {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  Worker StartSource(const std::string& name, const BeforeElement& before = nullptr) const {
    return StartWorker(name, {.ops = {Patterns(before)}});
  }
  void Submit(const Dataset& dataset, JobOptions job = {}) {
    ASSERT_OK(client_.CreateDataset("d", dataset));
    job.name = "j";
    ASSERT_OK(client_.SubmitJob("d", job));
  }
  Consumer Consume(const ConsumeOptions& options = {}) {
    return Must(trainer_.Consume("j", options));
  }
  JobInfo Info() { return Must(client_.DescribeJob("j")); }

  const std::string folder_ = absl::StrCat(testing::TempDir(), "jobs-", getpid());
  Client client_ = Connect();
  Worker trainer_ = StartWorker("trainer/0");
};

}  // namespace tensorferry
