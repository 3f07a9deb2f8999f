#include "dataplane/backends/ucx/backend.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"

#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/memory_events.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {
namespace {

// UCX's module for NVIDIA's cards asks for the verbs module by a name that every copy of UCX uses,
// and would corrupt another copy that had loaded its own first. Our wheel's asks by path.
absl::Status CheckUcxGetsItsOwnModules() {
  void* first = dlopen("libuct_ib.so.0", RTLD_LAZY | RTLD_NOLOAD);
  if (first == nullptr) return absl::OkStatus();
  Dl_info ours{};
  Dl_info theirs{};
  dladdr(reinterpret_cast<void*>(ucs_status_string), &ours);
  dladdr(dlsym(first, "ucs_status_string"), &theirs);
  dlclose(first);
  if (ours.dli_fbase == theirs.dli_fbase) return absl::OkStatus();
  std::ifstream module(
      std::filesystem::path(ours.dli_fname).replace_filename("ucx/libuct_ib_mlx5.so.0"));
  if (!module || absl::StrContains(std::string(std::istreambuf_iterator(module), {}),
                                   "$ORIGIN/libuct_ib.so.0")) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kFailedPrecondition, ours.dli_fname,
               " would get the modules of another UCX, ", theirs.dli_fname,
               "; use the one in Tensorferry's wheel, or start a worker before that one loads");
}

UcxBackend::Description ParseDescription(const LinkEndInfo& end) {
  return FrameReader(std::as_bytes(std::span(end.description))).Get<UcxBackend::Description>();
}

}  // namespace

absl::Status UcxBackend::CheckUsable(const absl::Status& allowed) {
  if (UcxCopiesAreEntangled()) {
    return absl::FailedPreconditionError(
        "this process has two copies of UCX, and the first one's symbols are global");
  }
  FERRY_RETURN_IF_ERROR(CheckUcxGetsItsOwnModules());
  return allowed;
}

std::string UcxBackend::Library() { return absl::StrCat("UCX ", ucp_get_version_string()); }

std::string UcxBackend::Describe() const {
  const Description description{LoadedUcxVersion(), tuning_.segment};
  return {reinterpret_cast<const char*>(&description), sizeof(description)};
}

absl::Status UcxBackend::CanReach(const LinkEndInfo& ours, const LinkEndInfo& theirs) const {
  const Description a = ParseDescription(ours);
  const Description b = ParseDescription(theirs);
  const bool incompatible = std::min(a.version, b.version) < kUcxWithNewProtocols;
  if (a.version != b.version && (incompatible || needs_same_version())) {
    return Error(absl::StatusCode::kFailedPrecondition, ours.worker, " has UCX ", a.version.major,
                 ".", a.version.minor, " and ", theirs.worker, " has UCX ", b.version.major, ".",
                 b.version.minor,
                 incompatible ? ", which do not work together; use the same UCX on both" : "");
  }
  if (a.segment == b.segment) return absl::OkStatus();
  // The larger segments would crash the other end.
  return Error(absl::StatusCode::kFailedPrecondition, ours.worker, " uses segments of ", a.segment,
               " bytes and ", theirs.worker, " of ", b.segment);
}

bool UcxBackend::idle() const {
  return std::ranges::all_of(workers_, &std::weak_ptr<UcxWorker>::expired);
}

absl::StatusOr<std::shared_ptr<UcxWorker>> UcxBackend::NewWorker(
    const std::shared_ptr<UcxContext>& context) {
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker,
                         UcxWorker::Create(engine_, context, tuning_.report_room_every > 0));
  std::erase_if(workers_, std::mem_fn(&std::weak_ptr<UcxWorker>::expired));
  workers_.push_back(worker);
  return worker;
}

absl::StatusOr<std::shared_ptr<UcxWorker>> UcxBackend::SharedWorker(
    const std::shared_ptr<UcxContext>& context, const std::string& peer) {
  for (const std::weak_ptr<UcxWorker>& each : workers_) {
    std::shared_ptr<UcxWorker> worker = each.lock();
    if (worker != nullptr && worker->context() == context && worker->InStepWith(peer))
      return worker;
  }
  return NewWorker(context);
}

}  // namespace tensorferry
