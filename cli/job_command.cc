
#include "absl/strings/str_format.h"

#include "base/status.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr size_t kSkipsShown = 20;

std::string Seconds(absl::Duration time) {
  return absl::StrFormat("%.1f s", absl::ToDoubleSeconds(time));
}

Json ToBriefJson(const JobInfo& job) {
  return {{"name", job.name},
          {"dataset", job.dataset},
          {"output", NullIfEmpty(job.output)},
          {"state", NameOf(job.state)},
          {"error", NullIfEmpty(job.error)},
          {"waiting_for", NullIfEmpty(job.waiting_for)},
          {"epochs", job.epochs},
          {"tasks", job.tasks},
          {"running", job.running},
          {"finished", job.finished},
          {"skipped", job.skipped},
          {"elements", job.elements},
          {"seconds", absl::ToDoubleSeconds(job.elapsed)},
          {"consumers", job.consumers}};
}

Json ToJson(const JobInfo& job) {
  Json object = ToBriefJson(job);
  object["workers"] = Json::array();
  for (const WorkerHistory& worker : job.workers) {
    object["workers"].push_back({{"name", worker.name},
                                 {"assigned", worker.assigned},
                                 {"finished", worker.finished},
                                 {"failed", worker.failed},
                                 {"seconds", absl::ToDoubleSeconds(worker.time)}});
  }
  object["skipped_tasks"] = Json::array();
  for (const SkippedTask& skip : job.skipped_tasks) {
    object["skipped_tasks"].push_back({{"task", skip.task},
                                       {"epoch", skip.epoch},
                                       {"description", skip.description},
                                       {"error", skip.error}});
  }
  return object;
}

std::string ToText(const JobInfo& job) {
  const uint64_t done = job.finished + job.skipped;
  std::string text = absl::StrCat(
      Quoted(job.name), ": ", Absl(NameOf(job.state)), " after ", Seconds(job.elapsed), "; reads ",
      Quoted(job.dataset), job.epochs > 1 ? absl::StrCat(" ", job.epochs, " times") : "",
      job.output.empty() ? "" : " into " + Quoted(job.output), "\n", DrawBar(done, job.tasks, 30),
      " ", done, " of ", job.tasks, " tasks (", job.skipped, " skipped), ", job.running,
      " running, ", job.elements, " elements");
  if (!job.error.empty()) absl::StrAppend(&text, "\n", Printable(job.error));
  if (!job.waiting_for.empty()) absl::StrAppend(&text, "\nwaiting: ", Printable(job.waiting_for));
  if (!job.consumers.empty())
    absl::StrAppend(&text, "\nconsumers: ", Printable(ListNames(job.consumers)));

  std::vector<std::vector<std::string>> rows = {
      {"WORKER", "ASSIGNED", "FINISHED", "FAILED", "TIME"}};
  for (const WorkerHistory& worker : job.workers) {
    rows.push_back({worker.name, absl::StrCat(worker.assigned), absl::StrCat(worker.finished),
                    absl::StrCat(worker.failed), Seconds(worker.time)});
  }
  if (!job.workers.empty()) absl::StrAppend(&text, "\n", FormatTable(std::move(rows)));
  for (size_t i = 0; i < std::min(kSkipsShown, job.skipped_tasks.size()); ++i) {
    const SkippedTask& skip = job.skipped_tasks[i];
    absl::StrAppend(&text, "\nskipped ", Printable(skip.description),
                    job.epochs > 1 ? absl::StrCat(" in epoch ", skip.epoch) : "", " ",
                    Printable(skip.error));
  }
  if (job.skipped > kSkipsShown) absl::StrAppend(&text, "\n--json lists more skipped tasks");
  return text;
}

absl::StatusOr<JobInfo> Follow(JobInfo job, Client& client, const Console& console) {
  const WaitLimit wait_limit{.cancel = console.interrupt()};
  ProgressBar bar(job.tasks, ProgressBar::Unit::kTasks);
  uint64_t shown = 0;
  std::string last_reason;
  for (Instant last_not_waiting = Now();; wait_limit.Pause(100ms)) {
    bar.Advance(job.finished + job.skipped - std::exchange(shown, job.finished + job.skipped));
    if (job.state != JobInfo::State::kRunning) return job;
    if (job.waiting_for.empty()) last_not_waiting = Now();
    if (Now() - last_not_waiting > 2s &&
        std::exchange(last_reason, job.waiting_for) != job.waiting_for) {
      bar.Say("waiting: " + Printable(last_reason));
    }
    FERRY_ASSIGN_OR_RETURN(
        job, client.DescribeJob(std::string(job.name), {.cancel = wait_limit.cancel}));
  }
}

absl::Status Show(JobInfo job, bool wait, Client& client, Console& console) {
  if (wait) {
    FERRY_ASSIGN_OR_RETURN(job, Follow(job, client, console));
  }
  console.Report(ToText(job), ToJson(job));
  return !wait || job.state == JobInfo::State::kSucceeded ? absl::OkStatus()
                                                          : absl::AbortedError(job.error);
}

}  // namespace

absl::Status SubmitJob(const std::string& dataset, const JobOptions& options, bool wait,
                       Client& client, Console& console) {
  FERRY_ASSIGN_OR_RETURN(JobInfo job,
                         client.SubmitJob(dataset, options, {.cancel = console.interrupt()}));
  const std::string line = "submitted " + Printable(job.name);
  if (!wait) return console.Report(line, ToJson(job)), absl::OkStatus();
  console.Say(line);
  return Show(std::move(job), wait, client, console);
}

absl::Status ShowJob(const std::string& name, bool wait, Client& client, Console& console) {
  FERRY_ASSIGN_OR_RETURN(JobInfo job, client.DescribeJob(name, {.cancel = console.interrupt()}));
  return Show(std::move(job), wait, client, console);
}

absl::Status ListJobs(Client& client, Console& console) {
  FERRY_ASSIGN_OR_RETURN(const auto jobs, client.ListJobs({.cancel = console.interrupt()}));
  std::vector<std::vector<std::string>> rows = {
      {"JOB", "DATASET", "STATE", "TASKS", "SKIPPED", "TIME"}};
  Json list = Json::array();
  for (const JobInfo& job : jobs) {
    rows.push_back({job.name, job.dataset, std::string(NameOf(job.state)),
                    absl::StrCat(job.finished + job.skipped, "/", job.tasks),
                    absl::StrCat(job.skipped), Seconds(job.elapsed)});
    list.push_back(ToBriefJson(job));
  }
  console.Report(FormatTable(std::move(rows)), {{"jobs", list}});
  return absl::OkStatus();
}

absl::Status CancelJob(const std::string& name, Client& client, Console& console) {
  FERRY_ASSIGN_OR_RETURN(const JobInfo job,
                         client.CancelJob(name, {.cancel = console.interrupt()}));
  console.Report(job.state == JobInfo::State::kCancelled
                     ? "cancelled " + Quoted(name)
                     : absl::StrCat(Quoted(name), " had ended already: ", Absl(NameOf(job.state))),
                 ToJson(job));
  return absl::OkStatus();
}

}  // namespace tensorferry
