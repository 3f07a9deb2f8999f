#include "dataplane/backends/ucx/backend.h"

#include <link.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "absl/strings/str_join.h"

#include "base/status.h"
#include "base/text.h"
#include "dataplane/transport/ucx_variables.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {
namespace {

// Two copies would both hook the process's memory calls, and each could miss what is freed.
absl::Status CheckOnlyOneUcxIsLoaded() {
  std::set<std::string> copies;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        // Python wheels bring their own under names like libucs-1a2b3c4d.so.0.
        const std::string name = std::filesystem::path(library->dlpi_name).filename();
        if (name.starts_with("libucs.") || name.starts_with("libucs-")) {
          static_cast<std::set<std::string>*>(found)->insert(library->dlpi_name);
        }
        return 0;
      },
      &copies);
  if (copies.size() <= 1) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "this process has loaded more than one UCX (",
               absl::StrJoin(copies, " and "), "); make its libraries use the same one");
}

UcxBackend::Description ParseDescription(const LinkEndInfo& end) {
  return FrameReader(std::as_bytes(std::span(end.description))).Get<UcxBackend::Description>();
}

}  // namespace

absl::Status UcxBackend::CheckUsable(const std::vector<std::string>& names,
                                     std::string_view shown) {
  FERRY_RETURN_IF_ERROR(CheckOnlyOneUcxIsLoaded());
  return CheckUcxAllows(names, shown);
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
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<UcxWorker> worker, UcxWorker::Create(engine_, context));
  std::erase_if(workers_, std::mem_fn(&std::weak_ptr<UcxWorker>::expired));
  workers_.push_back(worker);
  return worker;
}

absl::StatusOr<std::shared_ptr<UcxWorker>> UcxBackend::SharedWorker(
    const std::shared_ptr<UcxContext>& context) {
  std::shared_ptr<UcxWorker> last = workers_.empty() ? nullptr : workers_.back().lock();
  if (last != nullptr && last->context() == context) return last;
  return NewWorker(context);
}

}  // namespace tensorferry
