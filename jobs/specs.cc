#include "jobs/specs.h"

#include "absl/strings/str_format.h"

#include "base/limits.h"
#include "control/sessions/session_config.h"
#include "graph/nodes.h"
#include "graph/ops/builtin_ops.h"
#include "jobs/worker/file_ops.h"

namespace tensorferry {
namespace {

absl::StatusOr<Attrs> CheckUse(const char* role, const v1::OpUse& use) {
  FERRY_RETURN_IF_ERROR(CheckName(role, use.op(), kMaxNodeNameSize));
  for (const v1::Attr& arg : use.args()) {
    if (IsUtf8(arg.name()) && IsUtf8(arg.text())) continue;
    return Invalid("the ", role, "'s argument ", Quoted(arg.name()), " is not UTF-8");
  }
  FERRY_RETURN_IF_ERROR(CheckSize("the list of arguments", use.ByteSizeLong(), kMaxArgsSize));
  return ReadAttrs(use.args());
}

absl::Status CheckSource(const v1::OpUse& source) {
  FERRY_ASSIGN_OR_RETURN(const Attrs args, CheckUse("source", source));
  return IsFileOp(source.op()) ? Batching::From(args).status() : absl::OkStatus();
}

absl::Status CheckOutput(const v1::JobOutput& output) {
  FERRY_RETURN_IF_ERROR(WithContext("its output", CheckDatasetName(output.dataset())));
  if (output.folder().empty()) return Invalid("a batch job needs a folder to write to");
  FERRY_RETURN_IF_ERROR(CheckName("folder", output.folder(), kMaxNameSize - 64));
  FERRY_ASSIGN_OR_RETURN(const Attrs args, CheckUse("sink", output.sink()));
  if (output.sink().op() == kNpyOp) return Invalid("the built-in sink is \"safetensors\"");
  if (output.sink().op() == kSafetensorsOp && !args.empty()) {
    return Invalid("the built-in sink has no argument ", Quoted(args.begin()->first));
  }
  return CheckSource(output.source());
}

}  // namespace

absl::Status CheckRange(const char* name, int64_t value, int64_t max) {
  if (value >= 1 && value <= max) return absl::OkStatus();
  return Invalid(name, " must be from 1 to ", max);
}

absl::Status CheckDatasetName(std::string_view name) {
  return CheckName("dataset", name, kMaxJobNameSize);
}

absl::Status CheckNameOfJob(std::string_view name) {
  return CheckName("job", name, kMaxJobNameSize);
}

absl::Status CheckDataset(const v1::Dataset& dataset) {
  FERRY_RETURN_IF_ERROR(CheckDatasetName(dataset.name()));
  if (dataset.tasks() == 0) return Invalid("it has no tasks");
  FERRY_RETURN_IF_ERROR(CheckCount("tasks", dataset.tasks(), kMaxTasks));
  return CheckSource(dataset.source());
}

absl::Status CheckJobSpec(const v1::JobSpec& spec) {
  FERRY_RETURN_IF_ERROR(CheckNameOfJob(spec.name()));
  FERRY_RETURN_IF_ERROR(CheckDatasetName(spec.dataset()));
  FERRY_RETURN_IF_ERROR(DeviceFilters::Parse(spec.filters()).status());
  FERRY_RETURN_IF_ERROR(CheckRange("epochs", spec.epochs(), INT32_MAX));
  FERRY_RETURN_IF_ERROR(CheckRange("min_consumers", spec.min_consumers(), kMaxConsumers));
  FERRY_RETURN_IF_ERROR(CheckRange("tasks_per_worker", spec.tasks_per_worker(), kMaxTasksOfWorker));
  if (spec.stall_timeout_ms() < 1) return Invalid("stall_timeout must be at least 1 ms");
  if (spec.lease_ms() < 1) return Invalid("lease must be at least 1 ms");
  if (!spec.has_output()) return absl::OkStatus();
  if (spec.epochs() != 1) return Invalid("a batch job has one epoch");
  if (spec.min_consumers() != 1) return Invalid("a batch job has no consumers to wait for");
  return CheckOutput(spec.output());
}

std::string SessionNameOf(const v1::Job& job) {
  return absl::StrFormat("job/%s/%016x", job.spec().name(), job.id());
}

std::string OutputPathOf(const v1::Job& job, uint64_t task_index) {
  const v1::JobOutput& output = job.spec().output();
  return absl::StrFormat("%s%s%016x-%07d%s", output.folder(),
                         output.folder().ends_with('/') ? "" : "/", job.id(), task_index,
                         output.sink().op() == kSafetensorsOp ? ".safetensors" : "");
}

}  // namespace tensorferry
