// Moving bytes without sending them. The sender registers its memory and sends a read grant, and
// the receiver's RemoteReader reads from there. The receive is OK once the sender has confirmed
// that it held the memory until the last read ended.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "base/ownership.h"
#include "dataplane/engine/engine_lock.h"
#include "devices/gpu.h"
#include "tensor/strided.h"

namespace tensorferry {

class DestinationWriter;
class LinkPath;
class Payload;

// A range that the transport can reach for as long as this lives.
struct MemoryRegion {
  virtual ~MemoryRegion() = default;

  bool Contains(const std::byte* address) const {
    return range.data() <= address && address < range.data() + range.size();
  }
  // The start of `bytes`, up to this range's end.
  MutableBytes Clip(MutableBytes bytes) const {
    return bytes.first(std::min<size_t>(bytes.size(), range.data() + range.size() - bytes.data()));
  }

  // The size of this process's regions whose pages are locked. Back ends keep it up to date.
  static inline std::atomic<uint64_t> locked_bytes = 0;

  MutableBytes range;
  Gpu* gpu = nullptr;
  std::string key;  // Lets a peer read it.
};

// Keeps a range that a user registered ready for transfers.
using MemoryRegistration = Guard<struct MemoryRegistrationTag>;

// Makes memory readable by one peer. Used under the engine lock.
class MemoryRegistrar {
 public:
  virtual ~MemoryRegistrar() = default;
  // The region that a user has registered around a byte of host memory, or null.
  virtual std::shared_ptr<MemoryRegion> FindRegistered(const std::byte* /*address*/) {
    return nullptr;
  }
  // A region that contains `wanted`, which is host memory.
  virtual absl::StatusOr<std::shared_ptr<MemoryRegion>> Register(MutableBytes wanted) = 0;
  // Likewise, for a part of a shareable allocation.
  virtual absl::StatusOr<std::shared_ptr<MemoryRegion>> RegisterOnGpu(
      Gpu& gpu, const GpuAllocation& allocation, MutableBytes wanted) = 0;
  // The most that a transfer should register at once: a power of two.
  virtual size_t max_region_size() const = 0;
  // Whether registering the same memory again is cheap.
  virtual bool caches() const { return false; }
  // Whether the process has so little locked memory that few regions may be held at once.
  virtual bool limited() const { return false; }
};

// Which of a link's readers a grant is meant for.
enum class ReadMechanism : uint8_t { kTransport, kCudaIpc, kMapped };
inline constexpr ReadMechanism kReadMechanisms[] = {
    ReadMechanism::kTransport, ReadMechanism::kCudaIpc, ReadMechanism::kMapped};
constexpr uint8_t BitOf(ReadMechanism mechanism) { return 1 << static_cast<int>(mechanism); }

// Bytes of a peer's that a grant lets us read.
struct RemoteBytes {
  uint64_t size = 0;
  Bytes description;  // A RunGrant or a CudaIpcGrant.
};

// Lives while a caller waits for memory that is being read. See Link::Reclaim.
using ReclaimGuard = Guard<struct ReclaimTag>;

// Shared by the reads under one grant. Dropping the last copy tells the sender that they have
// ended.
using GrantGuard = Guard<struct GrantTag>;
using GrantHold = std::shared_ptr<GrantGuard>;

// One way to read a peer's memory. A transport's belongs to its connection, and the others to the
// link. Used under the engine lock.
class RemoteReader {
 public:
  struct Started {
    uint64_t size = 0;  // 0 refuses the grant, and the message is pulled again.
    // Set if the refusal is temporary, so the next pull takes grants again; the text is reported if
    // it persists. If null, the bytes come as chunks.
    const char* temporary = nullptr;
    bool at_once = false;  // The next pull takes grants again, and avoids the cause by its options.
  };

  virtual ~RemoteReader() = default;
  // For the sending side. The link's own readers have exporters instead.
  virtual MemoryRegistrar* registrar() = 0;
  // Whether a pull into `destination` should ask for grants of this kind.
  virtual bool Accepts(const Payload& destination, LinkPath& path) REQUIRES_ENGINE = 0;
  // Starts to read `from`, to `offset` in the writer's destination. It keeps
  // `grant` until that read has ended, and tells `writer` of every write that outlasts the call.
  virtual absl::StatusOr<Started> Read(const RemoteBytes& from, DestinationWriter& writer,
                                       uint64_t offset, const GrantHold& grant) REQUIRES_ENGINE = 0;
};

}  // namespace tensorferry
