// The ways to read a published version: Fetch, Prefetch, Inspect and Stream.

#include "runtime/weights/fetch/fetch.h"

#include <mutex>

#include "api/publication_impl.h"
#include "devices/blocking_ops.h"
#include "runtime/weights/fetch/inspection.h"
#include "runtime/weights/fetch/prefetching.h"
#include "runtime/weights/fetch/streaming.h"

namespace tensorferry {

struct Update::Impl {
  Impl(SessionRef ref, std::shared_ptr<Prefetching> task)
      : ref(std::move(ref)), task(std::move(task)) {}

  absl::Status Apply(void* stream, const CallOptions& options) {
    FERRY_RETURN_IF_ERROR(ref.CheckProcess());
    PendingUpdate& update = *task->update();
    const MutexLock lock(mutex);
    if (written) return absl::FailedPreconditionError("it has been applied already");
    if (const std::optional<Locator>& locator = task->request().locator) {
      FERRY_ASSIGN_OR_RETURN(const GpuEvents earlier_work, locator->RecordEvents(stream));
      FERRY_RETURN_IF_ERROR(
          AwaitEarlierWork(earlier_work, {After(ref.TimeoutOf(options.timeout)), options.cancel}));
    }
    FERRY_RETURN_IF_ERROR(update.Check(ref.context()));
    written = true;
    const absl::Status status = update.Write(ref.context());
    update.Release();
    return WithContext("the tensors are partly written, and need a fetch", status);
  }

  const SessionRef ref;
  const std::shared_ptr<Prefetching> task;
  Mutex mutex;
  bool written ABSL_GUARDED_BY(mutex) = false;
};

struct TensorStream::Impl {
  Impl(SessionRef ref, std::shared_ptr<Streaming> task)
      : ref(std::move(ref)), task(std::move(task)) {}
  ~Impl() { Close(); }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  void Close() const {
    if (!ref.forked()) task->Close();
  }

  const SessionRef ref;
  const std::shared_ptr<Streaming> task;
};

namespace {

// The state behind the future of a ReadTask. It owns the result, because destroying a publication
// or the last hold on a worker blocks, and so must not happen on the task's thread.
template <typename Result>
class ReadState : public internal::FutureState {
 public:
  // `complete` runs once, if the task succeeds.
  ReadState(std::shared_ptr<ReadTask> task, Result result, std::function<void(Result&)> complete)
      : task_(std::move(task)), result_(std::move(result)), complete_(std::move(complete)) {}

  static Future<Result> MakeFuture(std::shared_ptr<ReadTask> task, Result result,
                                   std::function<void(Result&)> complete) {
    auto state =
        std::make_shared<ReadState>(std::move(task), std::move(result), std::move(complete));
    const Result* value = &state->result_;
    return Future<Result>(std::move(state), value);
  }

  bool done() const override { return task_->done(); }
  void Cancel() override { task_->Cancel(); }
  void OnDone(std::function<void()> callback) override { task_->OnDone(std::move(callback)); }
  absl::Status Wait(absl::Duration timeout) override {
    FERRY_RETURN_IF_ERROR(task_->Wait(timeout));
    std::call_once(completed_, complete_, result_);
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<ReadTask> task_;
  Result result_;
  const std::function<void(Result&)> complete_;
  std::once_flag completed_;
};

absl::Status SetDestination(ReadRequest& request, const ShardGroup& out, void* stream,
                            const DeviceManager& devices) {
  Locator& locator = request.locator.emplace(devices);
  FERRY_ASSIGN_OR_RETURN(std::vector<LocalShard> shards, CheckShards(out, Access::kWrite, locator));
  FERRY_RETURN_IF_ERROR(CheckApart(shards));
  request.out = std::move(shards);
  FERRY_ASSIGN_OR_RETURN(request.earlier_work, locator.RecordEvents(stream));
  return absl::OkStatus();
}

absl::Status BindDevices(ReadRequest& request, const std::string& wanted,
                         const DeviceManager& devices) {
  if (request.locator) return request.locator->CheckAmong(devices);
  const Device* device = nullptr;
  if (!wanted.empty()) {
    FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(wanted));
    FERRY_ASSIGN_OR_RETURN(device, devices.Find(name));
  }
  if (device == nullptr) {
    FERRY_ASSIGN_OR_RETURN(device, devices.Find(DeviceId()));
  }
  request.device = {device->id, device->memory, device->gpu, nullptr};
  return absl::OkStatus();
}

}  // namespace

ReadRequest Session::Impl::MakeReadRequest(std::string_view published,
                                           std::optional<int64_t> version,
                                           std::optional<absl::Duration> timeout) const {
  return {.session = name,
          .name = std::string(published),
          .version = version,
          .allocation_limit = ref.runtime->allocation_limit(),
          .deadline = After(ref.TimeoutOf(timeout))};
}

absl::Status Session::Impl::StartRead(const std::shared_ptr<ReadTask>& task, const ShardGroup* out,
                                      const std::string& device, void* stream) const {
  ReadRequest& request = task->request();
  absl::Status status = [&] {
    FERRY_RETURN_IF_ERROR(CheckOpen());
    FERRY_RETURN_IF_ERROR(CheckPublishedName(request.name));
    if (out != nullptr) {
      if (!device.empty()) return Invalid("give `out` or `device`, not both");
      FERRY_RETURN_IF_ERROR(SetDestination(request, *out, stream, ref.runtime->devices()));
    }
    FERRY_RETURN_IF_ERROR(With([&](const WorkerSession& session) REQUIRES_ENGINE {
      return BindDevices(request, device, session.devices);
    }));
    if (request.device.gpu != nullptr) request.device.gpu->LoadKernels();
    return With([&](const WorkerSession& session) REQUIRES_ENGINE {
      if (session.rendezvous->draining()) return ShuttingDown();
      FERRY_RETURN_IF_ERROR(ref.runtime->fetch_threads().Submit([task] { task->Run(); }));
      session.publications->AddFetch(task);
      return absl::OkStatus();
    });
  }();
  if (status.ok()) return status;
  task->Refuse(status);
  return task->status();
}

Future<Fetched> Session::Impl::Fetch(std::string_view published, const ShardGroup* out,
                                     const FetchOptions& options) const {
  const auto fetch = std::make_shared<tensorferry::Fetch>(
      ref.context(), MakeReadRequest(published, options.version, options.timeout), options);
  fetch->request().check = options.check;
  Fetched result;
  if (StartRead(fetch, out, options.device, options.stream).ok() && options.serve)
    result.publication = Publication(std::make_shared<Publication::Impl>(ref, fetch->replica()));
  return ReadState<Fetched>::MakeFuture(fetch, std::move(result), [fetch](Fetched& fetched) {
    std::optional<Publication> publication = std::move(fetched.publication);
    fetched = fetch->TakeResult();
    fetched.publication = std::move(publication);
  });
}

Future<Fetched> Session::Fetch(std::string_view name, const FetchOptions& options) {
  return impl_->Fetch(name, nullptr, options);
}

Future<Fetched> Session::Fetch(std::string_view name, const ShardGroup& out,
                               const FetchOptions& options) {
  return impl_->Fetch(name, &out, options);
}

Future<Update> Session::Prefetch(std::string_view name, const ShardGroup& out,
                                 const PrefetchOptions& options) {
  const auto task = std::make_shared<Prefetching>(
      impl_->ref.context(), impl_->MakeReadRequest(name, options.version, options.timeout),
      options);
  task->request().check = options.check;
  impl_->StartRead(task, &out, {}, options.stream).IgnoreError();  // The future has it.
  return ReadState<Update>::MakeFuture(
      task, Update(std::make_shared<Update::Impl>(impl_->ref, task)), [](Update&) {});
}

const Fetched& Update::result() const { return impl_->task->update()->result; }

absl::StatusOr<Fetched> Update::Apply(void* stream, const CallOptions& options) const {
  FERRY_RETURN_IF_ERROR(
      WithContext(DescribeRead("apply", impl_->task->request()), impl_->Apply(stream, options)));
  return result();
}

absl::StatusOr<VersionInfo> Session::Inspect(std::string_view name, std::optional<int64_t> version,
                                             const CallOptions& options) {
  const auto task = std::make_shared<Inspection>(
      impl_->ref.context(), impl_->MakeReadRequest(name, version, options.timeout));
  FERRY_RETURN_IF_ERROR(impl_->StartRead(task, nullptr, {}, nullptr));
  const std::stop_callback cancel(options.cancel, [&] { task->Cancel(); });
  FERRY_RETURN_IF_ERROR(task->Wait(absl::InfiniteDuration()));
  return task->TakeResult();
}

absl::StatusOr<TensorStream> Session::Stream(std::string_view name, const StreamOptions& options) {
  const SessionRef& ref = impl_->ref;
  const auto task = std::make_shared<Streaming>(
      ref.context(), impl_->MakeReadRequest(name, options.version, options.timeout),
      options.buffer_size, ref.TimeoutOf(options.timeout));
  FERRY_RETURN_IF_ERROR(impl_->StartRead(task, nullptr, options.device, nullptr));
  FERRY_RETURN_IF_ERROR(task->AwaitOpen(options.cancel));
  return TensorStream(std::make_shared<TensorStream::Impl>(ref, task));
}

const VersionInfo& TensorStream::info() const { return impl_->task->info(); }

absl::StatusOr<std::optional<std::pair<std::string, Tensor>>> TensorStream::Next(
    const CallOptions& options) const {
  FERRY_RETURN_IF_ERROR(impl_->ref.CheckProcess());
  return impl_->task->Next(
      {After(options.timeout.value_or(absl::InfiniteDuration())), options.cancel});
}

void TensorStream::Close() const { impl_->Close(); }

}  // namespace tensorferry
