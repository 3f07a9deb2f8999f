#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/future.h"
#include "tensorferry/graph.h"
#include "tensorferry/options.h"
#include "tensorferry/path.h"
#include "tensorferry/pool.h"
#include "tensorferry/publication.h"
#include "tensorferry/step.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// As RecvOptions::source: whichever member sends first.
inline constexpr char kAny[] = "<any>";

struct SendOptions {
  std::string to = {};  // A worker, with or without a device.
  int64_t step = 0;
  std::string meta = {};  // Any bytes, up to 64 KiB.
  std::optional<absl::Duration> timeout = {};
  // A cudaStream_t: the transfer starts after the work that is on it now. Null: the default stream
  // of each tensor's GPU. Once the transfer is done, any stream may use the tensors.
  void* stream = nullptr;
  // For language bindings: how a group's tensors nest among other values. Up to 16 MiB.
  std::string structure = {};
};

struct BroadcastOptions {
  // Workers, and filters such as "rollout/*", which stand for the other members that match now.
  // Unset: all the other members.
  std::optional<std::vector<std::string>> to = {};
  int64_t step = 0;  // The rest are as in SendOptions.
  std::string meta = {};
  std::optional<absl::Duration> timeout = {};
  void* stream = nullptr;
  std::string structure = {};
};

struct RecvOptions {
  // A worker, with or without a device; a filter such as "rollout/*"; or kAny.
  std::string source = {};
  int64_t step = 0;
  // Where to allocate. Unset: on the device that the sender named, or else in host memory.
  std::string device = {};
  std::optional<absl::Duration> timeout = {};
  void* stream = nullptr;  // As in SendOptions.
};

struct Message {
  std::string source;
  std::string meta;
  // What was allocated: a lone tensor, or a group in its sender's order. Neither is set by a
  // receive into the caller's buffers.
  Tensor tensor;
  std::vector<std::pair<std::string, Tensor>> group;
  bool is_group = false;
  std::string structure = {};  // As in SendOptions.
};

struct BarrierOptions {
  std::string job = {};  // Only this job's members meet. Unset: all.
  std::optional<absl::Duration> timeout = {};
  std::stop_token cancel = {};
  // How many must call it, including members that have yet to join. Unset: all that have joined.
  std::optional<int> count = {};
};

struct MemberChange {
  enum class Kind : uint8_t { kJoined, kLeft, kDied };

  Kind kind = Kind::kJoined;
  std::string name;
  std::string reason;  // Why it left or is taken for dead.
};

// A session's changes of membership since Session::Watch, in order.
class TENSORFERRY_API MemberWatch {
 public:
  // Waits for the next change. Once the session is over for this worker, the error says why.
  absl::StatusOr<MemberChange> Next(const CallOptions& options = {});

 private:
  friend class Session;
  struct Impl;
  explicit MemberWatch(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

// A worker's hold on a session, from Worker::Join. Dropping it leaves. Any thread may call it.
//
// Sends and receives match by source, destination, name and step, first in, first out. Neither
// blocks, and both wait for a peer that has not joined yet.
class TENSORFERRY_API Session {
 public:
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  const std::string& name() const;
  // What this session calls this worker, which a cluster definition may have renamed.
  const std::string& worker_name() const;

  // Completes OK once the receiving worker holds the message, which at any size may be only after
  // its receive is posted. The tensors must stay valid and unchanged until the future is done.
  Future<void> Send(std::string_view name, const TensorView& tensor, const SendOptions& options);
  Future<void> Send(std::string_view name, const TensorGroup& group, const SendOptions& options);

  // Sends one message to many, who each receive it as from Send. Those whose receives are posted
  // relay a large one to each other. It completes once every receiver holds the message or has
  // failed, and OK only if all hold it.
  Future<void> Broadcast(std::string_view name, const TensorView& tensor,
                         const BroadcastOptions& options = {});
  Future<void> Broadcast(std::string_view name, const TensorGroup& group,
                         const BroadcastOptions& options = {});

  // Ends the stream `name` to one worker, at every step, after what was already sent. Receives from
  // this worker that find no message then fail with IsEndOfStream; of those from kAny, one does. It
  // completes as a Send does, and has no buffer.
  Future<void> End(std::string_view name, const SendOptions& options);

  // Completes OK once the bytes are in place. The first form allocates. The others fill `out`,
  // which is the library's until the future is done; a message of other names, dtypes or shapes
  // leaves it untouched and stays receivable. A failure before the first byte consumes nothing.
  // Tensors in `out` may overlap only as the same memory, and only if their sources are equal.
  Future<Message> Recv(std::string_view name, const RecvOptions& options);
  Future<Message> Recv(std::string_view name, const TensorView& out, const RecvOptions& options);
  Future<Message> Recv(std::string_view name, const TensorGroup& out, const RecvOptions& options);
  // Gives up one of this session's receives without losing its message, which the next receive on
  // that key gets. An unfinished one ends as CANCELLED, and its send goes on. A finished
  // one's message is copied from its buffers, which must still hold it. Repeatable.
  absl::Status Unreceive(const Future<Message>& receive);

  // Publishes a snapshot of this worker's shards of a version, so they may change on return (on a
  // GPU, in stream order). If `options.copy` is false, they are in use until Retire returns.
  absl::StatusOr<Publication> Publish(std::string_view name, const ShardGroup& shards,
                                      const PublishOptions& options = {});
  // Waits until a version above `after` is visible, and returns the highest. Once after the
  // publishers have restarted, it returns their new run's highest whatever `after` is.
  absl::StatusOr<int64_t> WaitVersion(std::string_view name, std::optional<int64_t> after = {},
                                      const CallOptions& options = {});
  // Completes OK once exactly one version is in place. It waits for a version that is still to
  // come, and fails at once on one that is gone. The first form allocates every tensor. The second
  // fills `out`, which is the library's until the future is done, or with `serve` until the
  // result's publication is retired. `out` is untouched if any of it does not fit the version. If
  // this worker serves that memory from an earlier fetch, it retires that publication first.
  Future<Fetched> Fetch(std::string_view name, const FetchOptions& options);
  Future<Fetched> Fetch(std::string_view name, const ShardGroup& out, const FetchOptions& options);
  // Receives a version for `out`, which it only reads, and then retires what that memory serves.
  // `out` must last until the update has been applied or dropped.
  Future<Update> Prefetch(std::string_view name, const ShardGroup& out,
                          const PrefetchOptions& options = {});
  // These two wait for a version as Fetch does. A stream holds it until its last tensor is taken.
  absl::StatusOr<VersionInfo> Inspect(std::string_view name, std::optional<int64_t> version = {},
                                      const CallOptions& options = {});
  absl::StatusOr<TensorStream> Stream(std::string_view name, const StreamOptions& options = {});

  // Lets members read blocks of these tensors in place. They are in use until the pool is closed.
  absl::StatusOr<Pool> Expose(std::string_view name, const TensorGroup& layers,
                              const ExposeOptions& options = {});
  // Waits until `owner` has exposed the pool.
  absl::StatusOr<RemotePool> Open(std::string_view name, std::string_view owner,
                                  const CallOptions& options = {});
  Future<RemotePool> OpenAsync(std::string_view name, std::string_view owner,
                               std::optional<absl::Duration> timeout = {});

  // Adds to the session's graph, all or nothing, and returns the session's new version. The nodes
  // are placed on the members that it has now.
  absl::StatusOr<uint64_t> Extend(const Graph& graph, const CallOptions& options = {});
  // Runs one step, and returns with its buffers free. The plan for these names is cached.
  absl::StatusOr<Fetches> Run(const TensorGroup& feeds, const std::vector<std::string>& fetches,
                              const std::vector<std::string>& targets = {},
                              const StepOptions& options = {}, const std::stop_token& cancel = {});
  absl::StatusOr<Callable> MakeCallable(const StepSpec& spec, const CallableOptions& options = {});
  absl::StatusOr<PartialRun> BeginPartialRun(const StepSpec& spec, const CallOptions& options = {});

  // The members' names in order, of one job or of all.
  std::vector<std::string> Members(std::string_view job = {}) const;
  MemberWatch Watch() const;
  // Returns once every member has called it with this name, which can then be used again. It fails,
  // naming who is missing, at the timeout or when a member departs.
  absl::Status Barrier(std::string_view name, const BarrierOptions& options = {});

  // Opens the link to `peer` if need be, and says which transport and GPU path it uses.
  absl::StatusOr<Path> PathTo(std::string_view peer, const CallOptions& options = {});

  // Fails this worker's waiting and later transfers at `step`, drops its unreceived messages and
  // refuses new ones. The first status given for a step stays.
  void AbortStep(int64_t step,
                 const absl::Status& status = absl::AbortedError("the step was cleaned up"));
  // Fails all of this worker's waiting and later transfers with `status`, and leaves.
  void Abort(const absl::Status& status);

  // Gives up this hold. With its last hold, the worker leaves and its transfers are cancelled.
  void Leave();
  // Ends the session for every member. Repeatable.
  absl::Status Close(const CallOptions& options = {});

 private:
  friend class Worker;
  class Impl;
  explicit Session(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tensorferry
