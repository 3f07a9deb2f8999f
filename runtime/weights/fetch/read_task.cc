#include "runtime/weights/fetch/read_task.h"

#include "runtime/weights/fetch/consistency_check.h"

namespace tensorferry {

ReadTask::ReadTask(const char* verb, MemberContext member, ReadRequest request)
    : Completion(member.engine),
      member_(std::move(member)),
      request_(std::move(request)),
      verb_(verb) {
  member_.may_poll = false;
}

void ReadTask::Interrupt(const absl::Status& status, const absl::Status& /*for_peer*/) {
  if (done()) return;
  interruption_.Update(status);
  interrupted_.request_stop();
}

void ReadTask::Run() {
  const Instant begin = Now();
  absl::Status status = FindAndRead({request_.deadline, interrupted_.get_token()});
  OnEnd(status);
  const ProgressEngine::Lock lock(engine());
  if (!status.ok() && !interruption_.ok()) status = interruption_;
  engine().timeline().AddSince(begin, Activity::kFetch, request_.name, request_.session, status,
                               request_.version.value_or(0));
  Conclude(InContext(status));
}

absl::Status ReadTask::InContext(const absl::Status& status) const {
  return WithContext(DescribeRead(verb_, request_), status);
}

absl::Status ReadTask::FindAndRead(const WaitLimit& wait_limit) {
  FERRY_ASSIGN_OR_RETURN(Descriptions known,
                         member_.With([&](const WorkerSession& session) REQUIRES_ENGINE {
                           return session.publications->KnownDescriptions(request_.name);
                         }));
  Sources sources(member_, request_.name, std::move(known));
  FERRY_RETURN_IF_ERROR(sources.Find(request_.version, wait_limit));
  request_.version = sources.instance().version();
  if (request_.check)
    FERRY_RETURN_IF_ERROR(request_.check(sources.structures().list(), wait_limit.cancel));
  FERRY_RETURN_IF_ERROR(Read(sources, wait_limit));
  const auto remember = [&](const WorkerSession& session) REQUIRES_ENGINE {
    session.publications->RememberDescriptions(request_.name, sources.descriptions());
    return absl::OkStatus();
  };
  member_.With(remember).IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Assignment>> ReadTask::Plan(Sources& sources,
                                                       const std::vector<Target>& targets,
                                                       FetchProblems& problems,
                                                       const WaitLimit& wait_limit) const {
  std::vector<Piece> uncovered;
  std::vector<Assignment> assignments = sources.Assign(targets, PiecesOf(targets), uncovered);
  problems.AddUncovered(targets, uncovered);
  if (absl::Status status = problems.ToStatus(); !status.ok()) {
    if (!sources.complete() && problems.only_gaps()) {
      return WithContext(
          absl::StrCat("what is left of that version is not enough (", status.message(), ")"),
          sources.Loss());
    }
    if (uncovered.empty() || sources.instance().publishers() > 1) return status;
    return WithMessage(status,
                       absl::StrCat(status.message(), " (it was published with publishers=1)"));
  }
  const size_t failures = sources.failures();
  FERRY_RETURN_IF_ERROR(CompareOverlaps(member_, sources, targets, assignments, wait_limit));
  FERRY_RETURN_IF_ERROR(CompareTiedTensors(member_, sources, targets, wait_limit));
  if (sources.failures() > failures) return sources.AssignAll(targets);
  return assignments;
}

void ReadTask::Report(Sources& sources, uint64_t replica_id) const {
  sources.Detach();
  v1::Receipt receipt;
  receipt.set_name(request_.name);
  receipt.set_version(sources.instance().version());
  receipt.set_edition(sources.instance().id());
  receipt.set_publishers(sources.instance().publishers());
  *receipt.mutable_stamp() = sources.instance().stamp();
  const auto note = [&](const WorkerSession&) REQUIRES_ENGINE {
    member_.directory.NoteFetched(member_.handle, receipt, replica_id);
    return absl::OkStatus();
  };
  member_.With(note).IgnoreError();
  member_.directory.Flush(member_.handle, interrupted_.get_token());
}

absl::StatusOr<std::shared_ptr<FetchedMemory>> ReadTask::FindFetchedMemory() const {
  return member_.With([&](const WorkerSession& session) REQUIRES_ENGINE {
    return session.publications->FetchedMemoryOf(request_.name);
  });
}

std::string DescribeRead(const char* verb, const ReadRequest& request) {
  return absl::StrCat(verb, " ", Quoted(request.name),
                      request.version ? absl::StrCat(" version ", *request.version) : "",
                      " in session ", Quoted(request.session));
}

VersionInfo DescribeVersion(const Sources& sources) {
  const v1::Edition& instance = sources.instance();
  VersionInfo info{
      instance.version(), instance.stamp().run(), instance.meta(), {}, sources.structures().list()};
  for (const TensorCatalog::Holdings& tensor : sources.catalog().tensors()) {
    const ShardSpec& spec = *tensor[0].spec;
    info.tensors.push_back({spec.name, spec.published_dtype, spec.global_shape});
  }
  return info;
}

}  // namespace tensorferry
