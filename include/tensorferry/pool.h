// Paged memory, such as a KV cache, whose blocks other workers read and write in place.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "tensorferry/export.h"
#include "tensorferry/future.h"
#include "tensorferry/options.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

struct ExposeOptions {
  // The dimension that counts blocks, in the owner's tensors and in its peers'. May be negative.
  int block_dim = 0;
  bool writable = false;
  // Whether peers reach blocks only with a ticket.
  bool require_lease = false;
  void* stream = nullptr;  // A cudaStream_t: peers wait for the work that is on it now.
};

struct LeaseOptions {
  // It expires after this long, unless a reader has claimed it and so keeps renewing it.
  absl::Duration ttl = absl::Seconds(30);
  int readers = 1;          // How many workers must release it.
  void* stream = nullptr;   // Its readers wait for the work that is on it now.
  std::string ticket = {};  // From MakeTicket. Empty: the pool makes one.
};

// A ticket to lease under within `ttl`, once in each pool. It needs no worker. A read, write or
// claim that comes before the lease waits for it. Owners judge the expiry by their own clocks.
TENSORFERRY_API absl::StatusOr<std::string> MakeTicket(absl::Duration ttl = absl::Seconds(30));

enum class LeaseEnd : uint8_t { kReleased, kExpired, kRevoked, kReaderDied };

// Blocks that are lent out. Copies share the lease, and dropping them does not end it.
class TENSORFERRY_API BlockLease {
 public:
  // Plain ASCII. Whoever in the session has it can use the lease.
  const std::string& ticket() const;
  // Completes once the lease has ended and no peer uses the blocks, which are then free. It has no
  // deadline but the lease's own, and cancelling it ends only the wait.
  Future<LeaseEnd> Returned() const;
  // Ends the lease, and fails its transfers. Wait for Returned before reusing the blocks.
  void Revoke() const;

 private:
  friend class Pool;
  struct Impl;
  explicit BlockLease(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

// Exposed tensors, which must stay valid until it is closed. Dropping the last copy closes it.
class TENSORFERRY_API Pool {
 public:
  // Under a ticket that has expired, the lease has returned already. A second lease under one
  // ticket is ALREADY_EXISTS.
  absl::StatusOr<BlockLease> Lease(std::vector<int64_t> index, const LeaseOptions& options = {});
  // Revokes every lease, and returns once no peer uses the tensors. Repeatable.
  void Close();
  // The pool is closed at once, and the future says when the tensors are free. It cannot be
  // cancelled.
  Future<void> CloseAsync();

 private:
  friend class Session;
  struct Impl;
  explicit Pool(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

// The elements from `start` up to `stop` of one dimension, which may be negative.
struct DimRange {
  int dim = 0;
  int64_t start = 0;
  int64_t stop = 0;
};

// Which blocks move. Give a ticket, an index, or both for some of a lease's blocks.
struct Blocks {
  std::string ticket = {};
  std::optional<std::vector<int64_t>> index = {};  // The owner's blocks.
  // The caller's blocks, in the same order. Unset: its first ones, or for a whole lease all.
  std::optional<std::vector<int64_t>> local_index = {};
  // Narrows each of the owner's blocks, to some heads for example.
  std::vector<DimRange> slices = {};
};

struct BlockOptions {
  bool release = true;  // Whether success releases the ticket.
  // If set, success sends the owner a message of this name: an empty group, with `meta`.
  std::string notice = {};
  std::string meta = {};
  std::optional<absl::Duration> timeout = {};
  void* stream = nullptr;  // As in SendOptions.
};

// A read or write that is checked and laid out once. The caller's tensors must outlive it.
class TENSORFERRY_API PreparedTransfer {
 public:
  // Completes as RemotePool::Read or Write does, and uses the tensors until then.
  Future<void> Run(const BlockOptions& options = {}) const;

 private:
  friend class RemotePool;
  struct Impl;
  explicit PreparedTransfer(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

// Another worker's pool. Once that is closed or its owner replaced, every use fails with ABORTED.
// Any thread may call it.
class TENSORFERRY_API RemotePool {
 public:
  struct Layer {
    std::string name;
    DType dtype;
    Dims shape;
  };

  const std::vector<Layer>& layers() const;
  int block_dim() const;

  // Each completes OK once the bytes are in `out` or in the owner's memory, and any notice is
  // delivered. The caller's tensors are the library's until the future is done. They are matched
  // with layers by name, and may be only some of them. Each has its layer's dtype and sliced shape,
  // but any number of blocks.
  Future<void> Read(const Blocks& blocks, const TensorGroup& out,
                    const BlockOptions& options = {}) const;
  Future<void> Write(const Blocks& blocks, const TensorGroup& in,
                     const BlockOptions& options = {}) const;
  absl::StatusOr<PreparedTransfer> PrepareRead(const Blocks& blocks, const TensorGroup& out) const;
  absl::StatusOr<PreparedTransfer> PrepareWrite(const Blocks& blocks, const TensorGroup& in) const;

  // Keeps the lease renewed until this worker releases it or leaves the session.
  absl::Status Claim(std::string_view ticket, const CallOptions& options = {}) const;
  Future<void> ClaimAsync(std::string_view ticket,
                          std::optional<absl::Duration> timeout = {}) const;
  // Gives back a lease that will not be read. OK if it has ended already, or is yet to be made.
  absl::Status Release(std::string_view ticket, const CallOptions& options = {}) const;
  Future<void> ReleaseAsync(std::string_view ticket,
                            std::optional<absl::Duration> timeout = {}) const;

 private:
  friend class Session;
  friend class PreparedTransfer;
  struct Impl;
  explicit RemotePool(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

}  // namespace tensorferry
