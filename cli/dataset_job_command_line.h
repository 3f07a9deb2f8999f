#pragma once

#include <functional>
#include <string>

#include "base/limits.h"
#include "cli/commands.h"
#include "cli/flags.h"

namespace tensorferry {

// Declares the arguments of `dataset` and `job`, and holds their values.
class DatasetJobCommandLine {
 public:
  using Action = std::function<absl::Status(Console&)>;
  // Adds a subcommand to `parent`.
  using Add =
      std::function<Command(CLI::App& parent, const char* name, const char* help, const Action&)>;

  void AddTo(CLI::App& app, const Add& add) {
    add_ = add;
    AddDatasets(*app.add_subcommand("dataset", "Create, list, show or delete datasets")
                     ->require_subcommand(1));
    AddJobs(
        *app.add_subcommand("job", "Submit, list, follow or cancel jobs")->require_subcommand(1));
  }

 private:
  template <typename Run>
  Command AddCall(CLI::App& parent, const char* name, const char* help, Run run) {
    Command command = add_(parent, name, help, [this, run](Console& console) -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect(client_));
      return run(client, console);
    });
    AddClientOptions(command, client_);
    return command;
  }

  template <typename Run>
  Command AddNamed(CLI::App& parent, const char* name, const char* help, Run run) {
    Command command = AddCall(parent, name, help, [this, run](Client& client, Console& console) {
      return run(name_, client, console);
    });
    command->add_option("NAME", name_, "Its name")->required();
    return command;
  }

  static void AddArguments(Command& command, const std::string& flag, Attrs& args,
                           const std::string& help) {
    const auto store = [flag, &args](const std::vector<std::string>& texts) {
      for (const std::string& text : texts) {
        const absl::Status status = ParseArgument(text, args);
        if (!status.ok()) throw CLI::ValidationError(flag, std::string(status.message()));
      }
    };
    command->add_option_function<std::vector<std::string>>(flag, store, help + "; repeatable")
        ->type_name("NAME=VALUE")
        ->allow_extra_args(false);
  }

  void AddDatasets(CLI::App& parent) {
    Command create = AddCall(parent, "create", "Name a list of files or of index ranges",
                             std::bind_front(CreateDataset, std::cref(dataset_)));
    create->add_option("NAME", dataset_.name, "Its name")->required();
    CLI::Option* paths = create->add_option(
        "PATH", dataset_.paths, "A task for each file; a folder stands for its tensor files");
    CLI::Option* range = create.Option("--range", "N", dataset_.range, ParseCount,
                                       "In place of files, the indices below N");
    create.Option("--task-size", "N", dataset_.task_size, ParseCount, "The indices in each task")
        ->needs(range);
    range->needs("--task-size")->excludes(paths);
    create.Option("--source", "OP", dataset_.source, SomeText,
                  "What makes the elements (the built-in reader of .safetensors and .npy)");
    AddArguments(create, "--arg", dataset_.args, "An argument of the source's, such as batch=32");

    AddCall(parent, "list", "List the datasets", ListDatasets);
    AddNamed(parent, "show", "Show a dataset's tasks", ShowDataset);
    AddNamed(parent, "delete", "Delete a dataset, but none of its files", DeleteDataset);
  }

  void AddJobs(CLI::App& parent) {
    Command submit =
        AddCall(parent, "submit", "Start a job", [this](Client& client, Console& console) {
          if (!output_.dataset.empty()) job_.output = output_;
          return SubmitJob(name_, job_, wait_, client, console);
        });
    submit->add_option("DATASET", name_, "What it reads")->required();
    submit.Option("--as", "NAME", job_.name, SomeText, "The job's name (a random one)")
        ->envname("TENSORFERRY_JOB_NAME");
    submit.Option("--epochs", "N", job_.epochs, NumberIn(1, INT32_MAX),
                  "Passes over the dataset (1)");
    submit.Option("--shuffle-seed", "N", job_.shuffle_seed, ParseWhole, "Shuffle the tasks");
    submit.Switch("--skip-failed", job_.skip_failed,
                  "Skip a task that has failed three times, rather than fail the job");
    submit
        .Option("--workers", "LIST", job_.filters, ParseTexts,
                "Filters for the workers that may run it, such as /job:data (all)")
        ->envname("TENSORFERRY_JOB_WORKERS");
    submit.Option("--min-consumers", "N", job_.min_consumers, NumberIn(1, kMaxConsumers),
                  "Begin once it has this many (1)");
    submit.Option("--tasks-per-worker", "N", job_.tasks_per_worker, NumberIn(1, kMaxTasksOfWorker),
                  "How many a worker runs at once for each consumer (1)");
    submit.Option("--stall-timeout", "SECONDS", job_.stall_timeout, ParseSeconds,
                  "A task fails after this long on one element (300)");
    submit.Option("--lease", "SECONDS", job_.lease, ParseSeconds,
                  "Collect the job after this long without a consumer (600)");
    AddOutput(submit);
    AddWait(submit);

    AddCall(parent, "list", "List the running jobs and the last 100 others", ListJobs);
    Command status = AddNamed(parent, "status", "Show a job's progress and its workers' history",
                              [this](const std::string& name, Client& client, Console& console) {
                                return ShowJob(name, wait_, client, console);
                              });
    AddWait(status);
    AddNamed(parent, "cancel", "Cancel a job", CancelJob);
  }

  void AddOutput(Command& submit) {
    CLI::Option* output = submit.Option("--output", "DATASET", output_.dataset, SomeText,
                                        "Makes it a batch job, with this result");
    submit.Option("--output-dir", "DIR", output_.folder, SomeText, "Where its workers write");
    submit.Option("--sink", "OP", output_.sink, SomeText, "What writes (safetensors)");
    AddArguments(submit, "--sink-arg", output_.sink_args, "An argument of the sink's");
    submit.Option("--output-source", "OP", output_.source, SomeText,
                  "The new dataset's source (safetensors)");
    AddArguments(submit, "--output-arg", output_.source_args, "An argument of that source's");
    output->needs("--output-dir");
    for (const char* flag :
         {"--output-dir", "--sink", "--sink-arg", "--output-source", "--output-arg"}) {
      submit->get_option(flag)->needs(output);
    }
  }

  void AddWait(Command& command) {
    command.Switch("--wait", wait_, "Follow it to its end, and fail unless it succeeds");
  }

  Add add_;
  ClientOptions client_ = CommandClientOptions();
  std::string name_;
  NewDataset dataset_;
  JobOptions job_;
  JobOutput output_;
  bool wait_ = false;
};

}  // namespace tensorferry
