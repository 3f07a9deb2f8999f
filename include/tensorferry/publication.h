// Versioned tensors, such as a model's weights, of which each reader fetches the parts it needs.
#pragma once

#include <atomic>
#include <cstdint>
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
  void* stream = nullptr;  // Readers wait for the work that is on it now.
};

// A worker's offer of one version, whose tensors must stay unchanged until it is retired. Copies
// share it, and dropping the last retires it without draining. Any thread may call it.
class TENSORFERRY_API Publication {
 public:
  int64_t version() const;
  // What this worker has delivered of it so far.
  uint64_t bytes_sent() const;
  // Whether it refuses new fetches.
  bool retired() const;

  // Returns once that many workers have fetched the version, from whichever sources.
  absl::Status WaitFetched(int readers, const CallOptions& options = {}) const;
  // Refuses new fetches, lets those under way go on until the timeout, and fails the rest. It
  // returns their number, once the tensors may change. Repeatable.
  size_t Retire(const CallOptions& options = {}) const;

 private:
  friend class Session;
  struct Impl;
  explicit Publication(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

// In bytes as they travel. The total is 0 until the fetch has been planned.
struct FetchProgress {
  std::atomic<uint64_t> done = 0;
  std::atomic<uint64_t> total = 0;
};

struct FetchOptions {
  std::optional<int64_t> version = {};  // Unset: the highest that is visible, or else the next.
  // Lets float16, bfloat16, float32 and float64 be fetched as one another.
  bool cast = false;
  // Whether others may fetch from this worker, from the moment each part is here. Tensors that were
  // cast are not served.
  bool serve = false;
  std::string device = {};  // Where to allocate. Unset: in host memory.
  std::shared_ptr<FetchProgress> progress = {};
  std::optional<absl::Duration> timeout = {};
  void* stream = nullptr;  // As in SendOptions.
};

struct Fetched {
  int64_t version = 0;
  std::string meta;
  // What was allocated: every tensor whole. Those that were one in the publisher's memory are one.
  std::vector<std::pair<std::string, Tensor>> tensors;
  std::optional<Publication> publication;  // With `serve`.
};

}  // namespace tensorferry
