// Datasets, jobs and consumers.

#include "python/native/bindings.h"
#include "python/native/options.h"
#include "python/native/tensors.h"
#include "tensorferry/client.h"
#include "tensorferry/worker.h"

namespace tensorferry::python {
namespace {

// The plain fields of tensorferry.JobInfo, and those of each WorkerHistory and SkippedTask.
auto JobRow(const JobInfo& job) {
  const auto worker_row = [](const WorkerHistory& worker) {
    return std::tuple(worker.name, worker.assigned, worker.finished, worker.failed,
                      absl::ToDoubleSeconds(worker.time));
  };
  const auto skipped_row = [](const SkippedTask& skip) {
    return std::tuple(skip.task, skip.epoch, Text(skip.description), Text(skip.error));
  };
  return std::tuple(
      std::tuple(job.name, job.dataset, job.output, NameOf(job.state), Text(job.error),
                 Text(job.waiting_for), job.epochs, job.tasks, job.running, job.finished,
                 job.skipped, job.elements, absl::ToDoubleSeconds(job.elapsed), job.consumers),
      Map(job.workers, worker_row), Map(job.skipped_tasks, skipped_row));
}

JobOptions ReadJobOptions(const nb::dict& given) {
  JobOptions job;
  Read(given, "name", job.name);
  Read(given, "epochs", job.epochs);
  Read(given, "shuffle_seed", job.shuffle_seed);
  Read(given, "skip_failed", job.skip_failed);
  Read(given, "filters", job.filters);
  Read(given, "min_consumers", job.min_consumers);
  Read(given, "tasks_per_worker", job.tasks_per_worker);
  Read(given, "stall_timeout", job.stall_timeout);
  Read(given, "lease", job.lease);
  if (!given.contains("output")) return job;
  JobOutput& output = job.output.emplace();
  Read(given, "output", output.dataset);
  Read(given, "folder", output.folder);
  Read(given, "sink", output.sink);
  Read(given, "sink_args", output.sink_args);
  Read(given, "source", output.source);
  Read(given, "source_args", output.source_args);
  return job;
}

std::vector<Task> TasksOf(const ListOf<TaskRow>& rows) {
  std::vector<Task> tasks;
  tasks.reserve(rows.size());
  for (nb::handle row : rows) {
    tasks.push_back({FromBytes(nb::cast<nb::bytes>(row[0])), nb::cast<int64_t>(row[1]),
                     nb::cast<std::optional<int64_t>>(row[2]).value_or(Task::kEnd)});
  }
  return tasks;
}

void BindDatasets(nb::module_& module) {
  module.def("create_dataset",
             [](Client& client, const std::string& name, const ListOf<TaskRow>& tasks,
                const std::string& source, const Attrs& args, Seconds timeout) {
               CallBlocking(timeout, client, &Client::CreateDataset, name,
                            Dataset{TasksOf(tasks), source, args});
             });
  module.def("read_dataset", [](Client& client, const std::string& name, Seconds timeout) {
    const Dataset dataset = CallBlocking(timeout, client, &Client::ReadDataset, name);
    return std::tuple(Map(dataset.tasks, [](const Task& task) { return ToRow(task); }),
                      dataset.source, dataset.args);
  });
  module.def("list_datasets", [](Client& client, Seconds timeout) {
    return Map(CallBlocking(timeout, client, &Client::ListDatasets), [](const DatasetInfo& info) {
      return std::tuple(info.name, info.tasks, info.source, info.args);
    });
  });
  module.def("delete_dataset", [](Client& client, const std::string& name, Seconds timeout) {
    CallBlocking(timeout, client, &Client::DeleteDataset, name);
  });
}

std::optional<ElementRow> NextOfConsumer(Consumer& consumer, double seconds) {
  absl::StatusOr<std::optional<Element>> element;
  WaitInSlices(seconds, [&](absl::Duration slice) {
    element = consumer.Next({slice});
    return !absl::IsDeadlineExceeded(element.status());
  });
  return ToRow(Checked(std::move(element)));
}

void BindConsumer(nb::module_& module) {
  module.def("consume", [](Worker& worker, const std::string& job, const OptionDict& given) {
    ConsumeOptions options;
    absl::Duration timeout;
    Read(given, "device", options.device);
    Read(given, "prefetch", options.prefetch);
    Read(given, "max_tasks", options.max_tasks);
    Read(given, "last_epoch", options.last_epoch);
    Read(given, "timeout", timeout);
    options.timeout = timeout;
    return Checked(Interruptibly([&](const std::stop_token& cancel) {
      options.cancel = cancel;
      return worker.Consume(job, options);
    }));
  });
  nb::class_<Consumer>(module, "Consumer")
      .def_prop_ro("epochs", &Consumer::epochs)
      .def("next", &NextOfConsumer)
      .def("wait", [](Consumer& consumer,
                      Seconds timeout) { CallBlocking(timeout, consumer, &Consumer::Wait); })
      .def("close", [](Consumer& consumer) { WithoutGil([&] { consumer.Close(); }); });
}

}  // namespace

TaskRow ToRow(const Task& task) {
  return {ToBytes(task.name), task.start,
          task.stop == Task::kEnd ? std::nullopt : std::optional(task.stop)};
}

std::optional<ElementRow> ToRow(std::optional<Element> element) {
  if (!element) return std::nullopt;
  nb::object tensors =
      element->is_group ? ToDict(std::move(element->group)) : nb::cast(std::move(element->tensor));
  if (!element->structure.empty()) tensors = nb::make_tuple(tensors, ToBytes(element->structure));
  return ElementRow(nb::borrow<nb::any>(tensors), element->epoch, element->task, element->index);
}

void BindJobs(nb::module_& module) {
  BindDatasets(module);
  BindConsumer(module);
  module.def("submit_job", [](Client& client, const std::string& dataset, const OptionDict& given,
                              Seconds timeout) {
    return JobRow(
        CallBlocking(timeout, client, &Client::SubmitJob, dataset, ReadJobOptions(given)));
  });
  const auto by_name = [&](const char* function, decltype(&Client::DescribeJob) method) {
    module.def(function, [method](Client& client, const std::string& name, Seconds timeout) {
      return JobRow(CallBlocking(timeout, client, method, name));
    });
  };
  by_name("describe_job", &Client::DescribeJob);
  by_name("wait_job", &Client::WaitJob);
  by_name("cancel_job", &Client::CancelJob);
  module.def("list_jobs", [](Client& client, Seconds timeout) {
    return Map(CallBlocking(timeout, client, &Client::ListJobs), &JobRow);
  });
}

}  // namespace tensorferry::python
