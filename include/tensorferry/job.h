// The data service: workers turn a dataset's tasks into elements, for consumers or for a sink.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/op.h"
#include "tensorferry/options.h"

namespace tensorferry {

struct Dataset {
  std::vector<Task> tasks = {};
  // A worker's own op, "safetensors" or "npy". Unset: one of those two, which read the file that a
  // task names. Their args are `batch`, the rows in an element, and `drop_last`. A folder on this
  // host stands for the tensor files in it.
  std::string source = {};
  Attrs args = {};
};

struct DatasetInfo {
  std::string name;
  uint64_t tasks = 0;
  std::string source;
  Attrs args;
};

// Where a batch job's elements go.
struct JobOutput {
  std::string dataset = {};  // Made once the whole job has succeeded, with a task for each file.
  std::string folder = {};   // On the workers.
  std::string sink = "safetensors";
  Attrs sink_args = {};
  // How the new dataset is read.
  std::string source = "safetensors";
  Attrs source_args = {};
};

struct JobOptions {
  std::string name = {};  // Unset: one that no other job has.
  int epochs = 1;
  // Each epoch then has another order of tasks, which depends on nothing else.
  std::optional<uint64_t> shuffle_seed = {};
  // Whether a task that has failed three times is skipped, or fails the job.
  bool skip_failed = false;
  std::vector<std::string> filters = {};  // The workers that may run it. Unset: all that can.
  int min_consumers = 1;                  // No task begins until it has this many.
  // How many a worker runs at once: for each consumer, or of a batch job.
  int tasks_per_worker = 1;
  // A task fails once its source or sink has spent this long on one element.
  absl::Duration stall_timeout = absl::Minutes(5);
  // The job is collected once it has had no consumer for this long. A batch job never is.
  absl::Duration lease = absl::Minutes(10);
  std::optional<JobOutput> output = {};  // Makes it a batch job.
};

struct WorkerHistory {
  std::string name;
  uint64_t assigned = 0;
  uint64_t finished = 0;
  uint64_t failed = 0;
  absl::Duration time;  // What its ended tasks took, with their waits for consumers.
};

struct SkippedTask {
  int64_t task = 0;  // Its index in the dataset.
  int64_t epoch = 0;
  std::string description;
  std::string error;
};

struct JobInfo {
  enum class State : uint8_t { kRunning, kSucceeded, kFailed, kCancelled, kCollected };

  std::string name;
  std::string dataset;
  std::string output;  // A batch job's dataset.
  State state = State::kRunning;
  std::string error;        // Why it has ended without success.
  std::string waiting_for;  // What holds it up, if anything.
  int epochs = 0;
  // Over all epochs. A task is finished once its consumer or sink has taken all of its elements.
  uint64_t tasks = 0;
  uint64_t running = 0;
  uint64_t finished = 0;
  uint64_t skipped = 0;
  uint64_t elements = 0;  // Of the finished tasks.
  absl::Duration elapsed;
  std::vector<std::string> consumers;
  std::vector<WorkerHistory> workers;
  std::vector<SkippedTask> skipped_tasks;  // The first 1,000.
};

// "running", "succeeded", "failed", "cancelled" or "collected".
TENSORFERRY_API std::string_view NameOf(JobInfo::State state);

struct ConsumeOptions {
  std::string device = {};  // Where elements are allocated. Unset: in host memory.
  // How many elements are received ahead. Those of up to 32 KiB also fill the receive budget.
  int prefetch = 8;
  // How many tasks it has at once, and so the most workers that feed it.
  int max_tasks = 16;
  // It takes nothing from later epochs. Unset: the job's last.
  std::optional<int> last_epoch = {};
  std::optional<absl::Duration> timeout = {};  // For Consume, and for each Next that names none.
  std::stop_token cancel = {};
};

// Takes a share of a job's elements. Dropping it closes it. Any thread may call it.
class TENSORFERRY_API Consumer {
 public:
  Consumer(Consumer&&) noexcept;
  Consumer& operator=(Consumer&&) noexcept;
  ~Consumer();

  // The next element, or nothing once no task is left for this consumer. A task's elements come in
  // order. ABORTED if the job has ended without success. After a timeout it can go on.
  absl::StatusOr<std::optional<Element>> Next(const CallOptions& options = {});
  // Returns once Next would not wait, and takes nothing. It fails only at a timeout or if
  // cancelled.
  absl::Status Wait(const CallOptions& options = {});
  int epochs() const;  // Of the job.
  // Gives what Next has not returned to the other consumers. Repeatable.
  void Close();

 private:
  friend class Worker;
  struct Impl;
  explicit Consumer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
