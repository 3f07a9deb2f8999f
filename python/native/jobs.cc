#include "python/native/jobs.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>

#include "python/native/options.h"
#include "tensorferry/client.h"
#include "tensorferry/worker.h"

namespace tensorferry::python {
namespace {

nb::tuple ToTuple(const JobInfo& job) {
  nb::list workers;
  for (const WorkerHistory& worker : job.workers) {
    workers.append(nb::make_tuple(worker.name, worker.assigned, worker.finished, worker.failed,
                                  absl::ToDoubleSeconds(worker.time)));
  }
  nb::list skipped;
  for (const SkippedTask& skip : job.skipped_tasks) {
    skipped.append(nb::make_tuple(skip.task, skip.epoch, Text(skip.description), Text(skip.error)));
  }
  const nb::tuple plain =
      nb::make_tuple(job.name, job.dataset, job.output, NameOf(job.state), Text(job.error),
                     Text(job.waiting_for), job.epochs, job.tasks, job.running, job.finished,
                     job.skipped, job.elements, absl::ToDoubleSeconds(job.elapsed), job.consumers);
  return nb::make_tuple(plain, workers, skipped);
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

// From (name as bytes, start, stop or None).
std::vector<Task> TasksOf(const nb::list& rows) {
  std::vector<Task> tasks;
  tasks.reserve(rows.size());
  for (nb::handle row : rows) {
    const auto name = nb::cast<nb::bytes>(row[0]);
    tasks.push_back({{name.c_str(), name.size()},
                     nb::cast<int64_t>(row[1]),
                     nb::cast<std::optional<int64_t>>(row[2]).value_or(Task::kEnd)});
  }
  return tasks;
}

void BindDatasets(nb::module_& module) {
  module.def("create_dataset", [](Client& client, const std::string& name, const nb::list& tasks,
                                  const std::string& source, const Attrs& args, Seconds timeout) {
    const Dataset dataset{TasksOf(tasks), source, args};
    Check(CallMaster(timeout, [&](const CallOptions& call) {
      return client.CreateDataset(name, dataset, call);
    }));
  });
  module.def("read_dataset", [](Client& client, const std::string& name, Seconds timeout) {
    const Dataset dataset = Checked(CallMaster(
        timeout, [&](const CallOptions& call) { return client.ReadDataset(name, call); }));
    nb::list tasks;
    for (const Task& task : dataset.tasks) tasks.append(ToPython(task));
    return nb::make_tuple(tasks, dataset.source, dataset.args);
  });
  module.def("list_datasets", [](Client& client, Seconds timeout) {
    nb::list rows;
    for (const DatasetInfo& info : Checked(CallMaster(
             timeout, [&](const CallOptions& call) { return client.ListDatasets(call); }))) {
      rows.append(nb::make_tuple(info.name, info.tasks, info.source, info.args));
    }
    return rows;
  });
  module.def("delete_dataset", [](Client& client, const std::string& name, Seconds timeout) {
    Check(CallMaster(timeout,
                     [&](const CallOptions& call) { return client.DeleteDataset(name, call); }));
  });
}

nb::object Next(Consumer& consumer, double seconds) {
  for (absl::Duration left = absl::Seconds(seconds);; left -= kSignalCheck) {
    absl::StatusOr<std::optional<Element>> element;
    WithoutGil([&] { element = consumer.Next({std::min(left, kSignalCheck)}); });
    if (!absl::IsDeadlineExceeded(element.status()) || left <= kSignalCheck) {
      return ToPython(Checked(std::move(element)));
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

void BindConsumer(nb::module_& module) {
  module.def("consume", [](Worker& worker, const std::string& job, const nb::dict& given) {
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
      .def("next", &Next)
      .def("close", [](Consumer& consumer) { WithoutGil([&] { consumer.Close(); }); });
}

}  // namespace

nb::tuple ToPython(const Task& task) {
  return nb::make_tuple(nb::bytes(task.name.data(), task.name.size()), task.start,
                        task.stop == Task::kEnd ? std::nullopt : std::optional(task.stop));
}

nb::object ToPython(std::optional<Element> element) {
  if (!element) return nb::none();
  nb::object tensors = element->is_group ? nb::dict() : nb::cast(std::move(element->tensor));
  for (auto& [name, tensor] : element->group) tensors[Text(name)] = std::move(tensor);
  return nb::make_tuple(tensors, element->epoch, element->task, element->index);
}

void BindJobs(nb::module_& module) {
  BindDatasets(module);
  BindConsumer(module);
  module.def("submit_job", [](Client& client, const std::string& dataset, const nb::dict& given,
                              Seconds timeout) {
    const JobOptions job = ReadJobOptions(given);
    return ToTuple(Checked(CallMaster(
        timeout, [&](const CallOptions& call) { return client.SubmitJob(dataset, job, call); })));
  });
  const auto by_name = [&](const char* function, decltype(&Client::DescribeJob) method) {
    module.def(function, [method](Client& client, const std::string& name, Seconds timeout) {
      return ToTuple(Checked(CallMaster(
          timeout, [&](const CallOptions& call) { return (client.*method)(name, call); })));
    });
  };
  by_name("describe_job", &Client::DescribeJob);
  by_name("wait_job", &Client::WaitJob);
  by_name("cancel_job", &Client::CancelJob);
  module.def("list_jobs", [](Client& client, Seconds timeout) {
    nb::list rows;
    for (const JobInfo& job : Checked(
             CallMaster(timeout, [&](const CallOptions& call) { return client.ListJobs(call); }))) {
      rows.append(ToTuple(job));
    }
    return rows;
  });
}

}  // namespace tensorferry::python
