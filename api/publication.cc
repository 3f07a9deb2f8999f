#include "tensorferry/publication.h"

#include "api/publication_impl.h"
#include "base/limits.h"
#include "tensor/elementwise.h"

namespace tensorferry {

namespace {

absl::Status CheckOptions(const PublishOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckSize("the metadata", options.meta.size(), kMaxPublishedMetaSize));
  FERRY_RETURN_IF_ERROR(CheckSize("the structure", options.structure.size(), kMaxStructureSize));
  if (options.publishers < 1) return Invalid("publishers must be at least 1");
  if (options.keep && *options.keep < 1) return Invalid("keep must be at least 1");
  if (!options.copy && (options.dtype || !options.device.empty())) {
    return Invalid("`dtype` and `device` are those of a snapshot, which copy=False does not take");
  }
  // float8_e8m0fnu is for scales, and would drop the sign of every weight.
  if (options.dtype &&
      (!IsCastableFloat(*options.dtype) || options.dtype == DType::kFloat8E8M0FNU)) {
    return Invalid("dtype must be float16, bfloat16, float32, float64 or a signed float8, not ",
                   Absl(NameOf(*options.dtype)));
  }
  return absl::OkStatus();
}

absl::StatusOr<SnapshotOptions> SnapshotOptionsOf(const PublishOptions& options,
                                                  const WorkerSession& session) REQUIRES_ENGINE {
  SnapshotOptions snapshot{options.dtype, std::nullopt, session.rendezvous->allows_staging(),
                           options.stream, options.delta};
  if (options.device.empty()) return snapshot;
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(options.device));
  FERRY_ASSIGN_OR_RETURN(const Device* device, session.devices.Find(name));
  if (device != nullptr) snapshot.device = device->gpu;
  return snapshot;
}

}  // namespace

int64_t Publication::version() const { return impl_->version->offer.version(); }

uint64_t Publication::run() const { return impl_->version->run; }
uint64_t Publication::bytes_sent() const { return impl_->version->bytes_sent(); }

bool Publication::retired() const { return impl_->version->retiring(); }
bool Publication::drained() const { return impl_->version->drained(); }

size_t Publication::Retire(const CallOptions& options) const { return impl_->Retire(options); }

absl::Status Publication::WaitFetched(int readers, const CallOptions& options) const {
  const SessionRef& ref = impl_->ref;
  const v1::Offer& offer = impl_->version->offer;
  v1::AwaitFetchedRequest request;
  request.set_member_id(ref.handle);
  request.set_name(offer.name());
  request.set_edition(impl_->version->instance_id);
  request.set_readers(readers);
  const std::stop_token retired = impl_->version->retired.get_token();
  absl::Status status =
      readers < 0 ? Invalid("readers must not be negative")
                  : ref.client().CallMaster(
                        ref.handle, options,
                        [&](const WaitLimit& wait_limit) {
                          return ref.runtime->directory().AwaitFetched(request, wait_limit);
                        },
                        retired);
  if (!status.ok() && retired.stop_requested())
    status = absl::FailedPreconditionError("this worker has retired it");
  return WithContext(absl::StrCat("wait for the readers of ", Quoted(offer.name()), " version ",
                                  offer.version(), " in session ", Quoted(ref.port->session())),
                     status);
}

absl::StatusOr<Publication> Session::Publish(std::string_view name, const ShardGroup& shards,
                                             const PublishOptions& options) {
  absl::StatusOr<Publication> published = [&]() -> absl::StatusOr<Publication> {
    const SessionRef& ref = impl_->ref;
    FERRY_RETURN_IF_ERROR(impl_->CheckOpen());
    FERRY_RETURN_IF_ERROR(CheckPublishedName(name));
    FERRY_RETURN_IF_ERROR(CheckOptions(options));
    Locator locator(ref.runtime->devices());
    PublishRequest request;
    request.keep = options.keep;
    FERRY_ASSIGN_OR_RETURN(request.shards, CheckShards(shards, Access::kRead, locator));
    FERRY_ASSIGN_OR_RETURN(request.earlier_work, locator.RecordEvents(options.stream));
    FERRY_RETURN_IF_ERROR(impl_->With([&](const WorkerSession& session) REQUIRES_ENGINE {
      if (options.copy) {
        FERRY_ASSIGN_OR_RETURN(request.snapshot, SnapshotOptionsOf(options, session));
      }
      return locator.CheckAmong(session.devices);
    }));

    const auto version = std::make_shared<OfferedVersion>();
    version->offer.set_name(std::string(name));
    version->offer.set_version(options.version);
    version->offer.set_publishers(options.publishers);
    version->offer.set_meta(options.meta);
    if (!options.structure.empty()) version->SetStructures(Structures({options.structure}));
    Publication publication(std::make_shared<Publication::Impl>(ref, version));
    FERRY_RETURN_IF_ERROR(ref.client().CallMaster(
        ref.handle, {options.timeout, options.cancel}, [&](const WaitLimit& wait_limit) {
          return tensorferry::Publish(ref.context(), version, std::move(request), wait_limit);
        }));
    return publication;
  }();
  if (published.ok()) return published;
  return impl_->InContext(published.status(), "publish ", Quoted(name), " version ",
                          options.version);
}

absl::StatusOr<int64_t> Session::WaitVersion(std::string_view name, std::optional<int64_t> after,
                                             const CallOptions& options) {
  int64_t version = 0;
  const SessionRef& ref = impl_->ref;
  absl::Status status = impl_->CheckOpen();
  if (status.ok()) {
    status = ref.client().CallMaster(ref.handle, options, [&](const WaitLimit& wait_limit) {
      FERRY_ASSIGN_OR_RETURN(version, ref.runtime->directory().WaitVersion(
                                          ref.handle, std::string(name), after, wait_limit));
      return absl::OkStatus();
    });
  }
  if (status.ok()) return version;
  return impl_->InContext(status, "wait for a version of ", Quoted(name),
                          after ? absl::StrCat(" after ", *after) : "");
}

}  // namespace tensorferry
