// Versioned tensors, such as a model's weights, of which each reader fetches the parts it needs.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/options.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// A tensor that is a part of a larger one. With neither offset nor global shape it is the whole.
struct Shard {
  // NOLINTNEXTLINE(google-explicit-constructor): a plain tensor is a shard.
  Shard(TensorView tensor, Dims offset = {}, Dims global_shape = {})
      : tensor(std::move(tensor)),
        offset(std::move(offset)),
        global_shape(std::move(global_shape)) {}

  TensorView tensor;
  Dims offset;  // Of its first element. Unset: all zeros.
  Dims global_shape;
};

// A name may come several times, with different parts.
using ShardGroup = std::vector<std::pair<std::string, Shard>>;

struct PublishOptions {
  int64_t version = 0;
  int publishers = 1;     // The version is visible once this many workers have published it.
  std::string meta = {};  // Any bytes, up to 4 KiB. Readers get the first that is not empty.
  std::optional<absl::Duration> timeout = {};
  std::stop_token cancel = {};
  // A cudaStream_t: the tensors are read after the work that is on it now. A snapshot of GPU memory
  // is queued on it, so later work on it is free to change them.
  void* stream = nullptr;

  // Whether readers get a snapshot. Otherwise they read the tensors where they lie, which must then
  // stay unchanged until the publication is retired.
  bool copy = true;
  // What the snapshot casts float16, bfloat16, float32 and float64 to: one of those, or a signed
  // float8.
  std::optional<DType> dtype = {};
  // Where the snapshot is. Unset: in host memory, or on each tensor's GPU if staging is forbidden.
  std::string device = {};
  // How many versions of the name this worker holds; it retires those that it published earlier.
  // Their fetches under way get at least 10 s. Unset: all.
  std::optional<int> keep = 2;
  // Whether it keeps what changed since the name's last snapshots, for readers that hold those.
  bool delta = true;
  // Any bytes, up to 16 MiB, that readers get with exactly this version. Python puts the containers
  // and plain values of a nested value here.
  std::string structure = {};
};

// A worker's offer of one version. Copies share it, and dropping the last retires it without
// draining. Any thread may call it.
class TENSORFERRY_API Publication {
 public:
  int64_t version() const;
  uint64_t run() const;         // As in Fetched.
  uint64_t bytes_sent() const;  // By this worker, so far, with the reads in progress.
  bool retired() const;         // Whether it refuses new fetches.
  bool drained() const;         // Whether it is retired, and no fetch reads it any longer.

  // Returns once that many workers have fetched the version, from whichever sources.
  absl::Status WaitFetched(int readers, const CallOptions& options = {}) const;
  // Refuses new fetches, lets those under way go on until the timeout, and fails the rest. It
  // returns how many it failed, once no peer uses the tensors and they are free. Repeatable.
  size_t Retire(const CallOptions& options = {}) const;

 private:
  friend class Session;
  struct Impl;
  explicit Publication(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

// Counts published bytes as they come into place. The total is 0 until the fetch has been planned.
struct FetchProgress {
  std::atomic<uint64_t> done = 0;
  std::atomic<uint64_t> total = 0;
};

// Is given a version's structures before any byte of its tensors moves, on the fetch's thread. An
// error fails the fetch. It must return soon once the token is stopped.
using StructureCheck =
    std::function<absl::Status(const std::vector<std::string>&, const std::stop_token&)>;

struct FetchOptions {
  std::optional<int64_t> version = {};  // Unset: the newest run's highest, or else its next.
  // Lets the float8 dtypes, float16, bfloat16, float32 and float64 be fetched as one another.
  bool cast = false;
  // Whether others may fetch from this worker, from the moment each part is here. Tensors that were
  // cast serve those who cast to the same dtype.
  bool serve = false;
  std::string device = {};  // Where to allocate. Unset: in host memory.
  std::shared_ptr<FetchProgress> progress = {};
  std::optional<absl::Duration> timeout = {};
  void* stream = nullptr;  // As in SendOptions.
  // If an earlier fetch of the name filled `out`, only the changes move where that is quicker.
  bool delta = true;
  // For an `out` that may hold much of the version from elsewhere, such as a file: on any link,
  // only the blocks whose checksums differ move.
  bool compare = false;
  StructureCheck check = {};
};

struct Fetched {
  int64_t version = 0;
  std::string meta;
  // What was allocated: every tensor whole. Those that were one in the publisher's memory are one.
  std::vector<std::pair<std::string, Tensor>> tensors;
  std::optional<Publication> publication;  // With `serve`.
  // Names the run of its publishers. It is higher after they have restarted from an earlier
  // version.
  uint64_t run = 0;
  uint64_t bytes_received = 0;  // Of tensors, deltas and their checksums.
  // The publishers' structures that are not empty, in the order of publishing. Equal ones come
  // once.
  std::vector<std::string> structures = {};
};

struct PrefetchOptions {
  std::optional<int64_t> version = {};  // These two are as in FetchOptions.
  bool cast = false;
  // The most host memory for parts that have no delta. Beyond it, RESOURCE_EXHAUSTED.
  uint64_t staging_limit = uint64_t{4} << 30;
  std::optional<absl::Duration> timeout = {};
  void* stream = nullptr;  // As in SendOptions.
  StructureCheck check = {};
};

// A version that has been received and checked, but not yet written to the prefetch's `out`. Copies
// share it, and dropping the last frees it. Any thread may call it.
class TENSORFERRY_API Update {
 public:
  const Fetched& result() const;  // What Apply returns.

  // Writes `out`, after the work that is on that cudaStream_t now, and needs no peer. If `out` has
  // changed since the prefetch, it fails with FAILED_PRECONDITION and writes nothing. It writes at
  // most once.
  absl::StatusOr<Fetched> Apply(void* stream = nullptr, const CallOptions& options = {}) const;

 private:
  friend class Session;
  struct Impl;
  explicit Update(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

struct PublishedTensor {
  std::string name;
  DType dtype;
  Dims shape;  // Of the whole.
};

struct VersionInfo {
  int64_t version = 0;
  uint64_t run = 0;
  std::string meta;
  std::vector<PublishedTensor> tensors;      // In the order in which they were published.
  std::vector<std::string> structures = {};  // As in Fetched.
};

struct StreamOptions {
  std::optional<int64_t> version = {};  // These two are as in FetchOptions.
  std::string device = {};
  // How far it reads ahead of the caller. A larger tensor comes alone.
  uint64_t buffer_size = 256 << 20;
  std::optional<absl::Duration> timeout = {};  // For the version, and then for each part.
  std::stop_token cancel = {};                 // For the version.
};

// The tensors of one version, each whole. Copies share it, and dropping the last closes it. Any
// thread may call it.
class TENSORFERRY_API TensorStream {
 public:
  const VersionInfo& info() const;

  // Nothing after the last. The options end only this wait, and a timeout as for a Future.
  absl::StatusOr<std::optional<std::pair<std::string, Tensor>>> Next(
      const CallOptions& options = {}) const;
  // Lets go of the version. Unless it has taken every tensor, this worker has not fetched it.
  void Close() const;

 private:
  friend class Session;
  struct Impl;
  explicit TensorStream(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

}  // namespace tensorferry
