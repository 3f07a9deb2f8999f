#include "base/device_name.h"

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxIdentifierSize = 253;

bool IsIdentifier(absl::string_view text) {
  return !text.empty() && text.size() <= kMaxIdentifierSize && absl::ascii_isalpha(text[0]) &&
         std::all_of(text.begin(), text.end(), [](char c) {
           return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
         });
}

bool IsNumberOrStar(absl::string_view text) {
  return text == "*" ||
         (!text.empty() && std::all_of(text.begin(), text.end(), absl::ascii_isdigit));
}

absl::Status ParseNumber(absl::string_view text, std::optional<int>& field) {
  if (!IsNumberOrStar(text)) return Invalid("expected a number from 0 up");
  if (text == "*") return absl::OkStatus();
  return absl::SimpleAtoi(text, &field.emplace()) ? absl::OkStatus()
                                                  : Invalid("the number is too large");
}

absl::Status ParseJob(absl::string_view text, DeviceName& name) {
  if (text == "*") return absl::OkStatus();
  name.job = std::string(text);
  return CheckJobName(Std(text));
}

// "GPU", "GPU:3" or "cuda:*".
absl::Status ParseDevice(absl::string_view text, DeviceName& name) {
  const size_t colon = text.find(':');
  const std::string type = absl::AsciiStrToUpper(text.substr(0, colon));
  if (type != "*") {
    if (!IsIdentifier(type)) return Invalid("expected a device type, such as CPU or GPU");
    name.type = type == "CUDA" ? "GPU" : type;
  }
  if (colon == absl::string_view::npos) return absl::OkStatus();
  return ParseNumber(text.substr(colon + 1), name.index);
}

absl::Status ParsePart(absl::string_view part, DeviceName& name, std::set<std::string>& seen) {
  const size_t colon = part.find(':');
  std::string field = absl::AsciiStrToLower(part.substr(0, colon));
  absl::string_view value = colon == absl::string_view::npos ? "" : part.substr(colon + 1);
  if (field == "cpu" || field == "gpu" || field == "cuda") {
    field = "device";
    value = part;
  }
  if (!seen.insert(field).second) return Invalid("the ", field, " is given twice");
  if (field == "job") return ParseJob(value, name);
  if (field == "replica") return ParseNumber(value, name.replica);
  if (field == "task") return ParseNumber(value, name.task);
  if (field == "device") return ParseDevice(value, name);
  return Invalid("expected JOB/TASK, or parts such as /job:NAME/replica:0/task:0/device:CPU:0");
}

// Rewrites a leading JOB/TASK or JOB/REPLICA/TASK in the long form.
void ExpandShortForm(std::vector<std::string>& parts) {
  const auto bare = [&](size_t i) {
    return i < parts.size() && parts[i].find(':') == std::string::npos;
  };
  if (!bare(0) || !bare(1)) return;
  if (!bare(2) || !IsNumberOrStar(parts[2]))
    parts.insert(parts.begin() + 1, parts[1] == "*" ? "*" : "0");
  parts[0].insert(0, "job:");
  parts[1].insert(0, "replica:");
  parts[2].insert(0, "task:");
}

template <typename T>
bool Differ(const std::optional<T>& a, const std::optional<T>& b) {
  return a && b && *a != *b;
}

const char* TypeName(DeviceType type) { return type == DeviceType::kCpu ? "CPU" : "GPU"; }

}  // namespace

absl::Status CheckJobName(std::string_view job) {
  if (IsIdentifier(Absl(job))) return absl::OkStatus();
  return Invalid("a job's name is a letter and then letters, digits, '_', '-' or '.', at most ",
                 kMaxIdentifierSize, " in all, unlike ", Quoted(job));
}

absl::StatusOr<DeviceName> DeviceName::Parse(std::string_view text) {
  FERRY_RETURN_IF_ERROR(CheckSize("the name", text.size(), kMaxNameSize));
  std::vector<std::string> parts =
      absl::StrSplit(absl::StripAsciiWhitespace(Absl(text)), '/', absl::SkipEmpty());
  ExpandShortForm(parts);
  DeviceName name;
  std::set<std::string> seen;
  for (const std::string& part : parts) {
    if (absl::Status status = ParsePart(part, name, seen); !status.ok()) {
      return Invalid("bad part ", Quoted(part), " in the name ", Quoted(text), ": ",
                     status.message());
    }
  }
  return name;
}

DeviceName DeviceName::Of(const WorkerName& worker, DeviceId device) {
  return {worker.job, worker.replica, worker.task, TypeName(device.type), device.index};
}

std::string DeviceName::ToString() const {
  std::string text;
  if (job) absl::StrAppend(&text, "/job:", *job);
  if (replica) absl::StrAppend(&text, "/replica:", *replica);
  if (task) absl::StrAppend(&text, "/task:", *task);
  if (type || index) {
    absl::StrAppend(&text, "/device:", type.value_or("*"), ":", index ? absl::StrCat(*index) : "*");
  }
  return text;
}

bool DeviceName::Matches(const DeviceName& other) const {
  return !Differ(job, other.job) && !Differ(replica, other.replica) && !Differ(task, other.task) &&
         !Differ(type, other.type) && !Differ(index, other.index);
}

absl::StatusOr<WorkerName> DeviceName::worker() const {
  if (job && task) return WorkerName{*job, replica.value_or(0), *task};
  return Invalid(Quoted(ToString()), " does not name one worker: it has no ", job ? "task" : "job",
                 "; write JOB/TASK, such as trainer/0");
}

absl::StatusOr<std::optional<DeviceId>> DeviceName::device() const {
  if (!type && !index) return std::nullopt;
  for (DeviceType known : {DeviceType::kCpu, DeviceType::kGpu}) {
    if (type == TypeName(known)) return DeviceId{known, index.value_or(0)};
  }
  return Error(absl::StatusCode::kNotFound, ToString(), " is neither a CPU nor a GPU");
}

absl::StatusOr<WorkerName> WorkerName::Parse(std::string_view text) {
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
  if (name.type || name.index) return Invalid(Quoted(text), " names a device, not a worker");
  return name.worker();
}

std::string WorkerName::ToString() const {
  return absl::StrCat("/job:", job, "/replica:", replica, "/task:", task);
}

std::string ToString(DeviceId device) {
  return absl::StrCat("/device:", TypeName(device.type), ":", device.index);
}

}  // namespace tensorferry
