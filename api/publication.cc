#include "tensorferry/publication.h"

#include <mutex>

#include "api/session_impl.h"
#include "base/limits.h"
#include "base/ownership.h"
#include "runtime/weights/fetch/fetch.h"
#include "tensor/elementwise.h"

namespace tensorferry {

struct Publication::Impl {
  Impl(SessionRef ref, std::shared_ptr<OfferedVersion> version)
      : ref(std::move(ref)), version(std::move(version)) {}
  ~Impl() {
    if (!ref.forked() && !DrainsByItself()) Retire({absl::ZeroDuration()});
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  size_t Retire(const CallOptions& options) {
    if (ref.forked()) return 0;
    tensorferry::Retire(ref.context(), version,
                        {After(ref.TimeoutOf(options.timeout)), options.cancel});
    if (version->offer.borrowed() && !unmapped.exchange(true)) {
      ref.runtime->UnmapInPeers(GpuExtentsOf(version->shards()));
    }
    MemoryOwner memory;  // These two are freed after the lock is released.
    std::shared_ptr<SnapshotMemory> snapshot;
    const ProgressEngine::Lock lock(*ref.engine());
    memory.swap(version->memory);
    snapshot.swap(version->snapshot);
    return version->revoked_fetches();
  }

  // A snapshot that `keep` has retired uses none of the caller's memory, so its readers may finish.
  bool DrainsByItself() const {
    const ProgressEngine::Lock lock(*ref.engine());
    return version->grace_deadline && !version->offer.borrowed();
  }

  const SessionRef ref;
  const std::shared_ptr<OfferedVersion> version;
  std::atomic<bool> unmapped = false;
};

namespace {

// The state behind a fetch's future. It owns the publication of a serving fetch, because destroying
// one blocks and so must not happen on the fetch's thread.
class FetchState : public internal::FutureState {
 public:
  FetchState(std::shared_ptr<Fetch> fetch, std::optional<Publication> publication)
      : fetch_(std::move(fetch)) {
    result_.publication = std::move(publication);
  }

  const Fetched& result() const { return result_; }

  bool done() const override { return fetch_->done(); }
  void Cancel() override { fetch_->Cancel(); }
  void OnDone(std::function<void()> callback) override { fetch_->OnDone(std::move(callback)); }
  absl::Status Wait(absl::Duration timeout) override {
    FERRY_RETURN_IF_ERROR(fetch_->Wait(timeout));
    std::call_once(taken_, [this] {
      Fetched fetched = fetch_->TakeResult();
      fetched.publication = std::move(result_.publication);
      result_ = std::move(fetched);
    });
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<Fetch> fetch_;
  std::once_flag taken_;
  Fetched result_;
};

absl::Status CheckName(std::string_view name) {
  return CheckSize("the name", name.size(), kMaxPublishedNameSize);
}

absl::Status CheckOptions(const PublishOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckSize("the metadata", options.meta.size(), kMaxPublishedMetaSize));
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
                           options.stream};
  if (options.device.empty()) return snapshot;
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(options.device));
  FERRY_ASSIGN_OR_RETURN(const Device* device, session.devices.Find(name));
  if (device != nullptr) snapshot.device = device->gpu;
  return snapshot;
}

// Checks the name and `out`, and makes `out` the request's destination.
absl::Status SetDestination(FetchRequest& request, const ShardGroup* out,
                            const DeviceManager& devices) {
  FERRY_RETURN_IF_ERROR(CheckName(request.name));
  if (out == nullptr) return absl::OkStatus();
  if (!request.options.device.empty()) return Invalid("give `out` or `device`, not both");
  request.locator.emplace(devices);
  FERRY_ASSIGN_OR_RETURN(request.out, CheckShards(*out, Access::kWrite, *request.locator));
  FERRY_RETURN_IF_ERROR(CheckApart(*request.out));
  FERRY_ASSIGN_OR_RETURN(request.earlier_work,
                         request.locator->RecordEvents(request.options.stream));
  return absl::OkStatus();
}

absl::Status BindDevices(FetchRequest& request, const DeviceManager& devices) {
  if (request.locator) return request.locator->CheckAmong(devices);
  const Device* device = nullptr;
  if (!request.options.device.empty()) {
    FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(request.options.device));
    FERRY_ASSIGN_OR_RETURN(device, devices.Find(name));
  }
  if (device == nullptr) {
    FERRY_ASSIGN_OR_RETURN(device, devices.Find(DeviceId()));
  }
  request.device = {device->id, device->memory, device->gpu, nullptr};
  return absl::OkStatus();
}

}  // namespace

int64_t Publication::version() const { return impl_->version->offer.version(); }

uint64_t Publication::run() const { return impl_->version->run; }
uint64_t Publication::bytes_sent() const { return impl_->version->bytes_sent(); }

bool Publication::retired() const { return impl_->version->retiring(); }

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
    FERRY_RETURN_IF_ERROR(CheckName(name));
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

Future<Fetched> Session::Impl::Fetch(std::string_view published, const ShardGroup* out,
                                     const FetchOptions& options) const {
  FetchRequest request{.session = name,
                       .name = std::string(published),
                       .options = options,
                       .allocation_limit = ref.runtime->allocation_limit(),
                       .deadline = After(ref.TimeoutOf(options.timeout))};
  absl::Status status = CheckOpen();
  if (status.ok()) status = SetDestination(request, out, ref.runtime->devices());
  if (status.ok()) {
    status = With([&](const WorkerSession& session)
                      REQUIRES_ENGINE { return BindDevices(request, session.devices); });
  }
  if (request.device.gpu != nullptr) request.device.gpu->LoadKernels();
  const auto fetch = std::make_shared<tensorferry::Fetch>(ref.context(), std::move(request));
  if (status.ok()) {
    status = With([&](const WorkerSession& session) REQUIRES_ENGINE {
      if (session.rendezvous->draining()) return ShuttingDown();
      FERRY_RETURN_IF_ERROR(
          ref.runtime->fetch_threads().Start("ferry-fetch", [fetch] { fetch->Run(); }));
      session.publications->AddFetch(fetch);
      return absl::OkStatus();
    });
  }
  std::optional<Publication> publication;
  if (!status.ok()) {
    fetch->Refuse(status);
  } else if (options.serve) {
    publication = Publication(std::make_shared<Publication::Impl>(ref, fetch->replica()));
  }
  auto state = std::make_shared<FetchState>(fetch, std::move(publication));
  const Fetched* result = &state->result();
  return Future<Fetched>(std::move(state), result);
}

Future<Fetched> Session::Fetch(std::string_view name, const FetchOptions& options) {
  return impl_->Fetch(name, nullptr, options);
}

Future<Fetched> Session::Fetch(std::string_view name, const ShardGroup& out,
                               const FetchOptions& options) {
  return impl_->Fetch(name, &out, options);
}

}  // namespace tensorferry
