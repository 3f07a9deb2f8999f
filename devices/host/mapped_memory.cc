#include "devices/host/mapped_memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <system_error>

#include "base/available_memory.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "devices/host/huge_pages.h"

namespace tensorferry {
namespace {

// Reading the limits takes longer than allocating less.
constexpr size_t kMaxUncheckedSize = 16 << 20;
// Older C libraries lack these names, and older kernels refuse them.
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

absl::Status MappingError(absl::StatusCode code, std::string_view action) {
  return Error(code, "cannot ", Absl(action), ": ", std::generic_category().message(errno));
}

uint64_t SoftLimit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

// The blocks that others can map. One for the process, never destroyed.
class MappedBlocks {
 public:
  static MappedBlocks& Get() {
    static auto* const blocks = new MappedBlocks;
    return *blocks;
  }

  size_t count() const { return count_.load(std::memory_order_relaxed); }

  void Add(const std::byte* start, size_t size, FileDescriptor file) {
    struct stat info {};
    fstat(file.get(), &info);
    const MutexLock lock(mutex_);
    const MappedKey key{++last_id_, size, info.st_ino, getpid(), file.get()};
    by_end_.emplace(start + size, Entry{{start, key}, std::move(file)});
    count_ = by_end_.size();
  }

  // The caller closes the descriptor, without the lock.
  FileDescriptor Remove(const std::byte* end) {
    const MutexLock lock(mutex_);
    auto entry = by_end_.extract(end);
    count_ = by_end_.size();
    return entry ? std::move(entry.mapped().file) : FileDescriptor();
  }

  std::optional<MappedBlock> Find(const std::byte* address) {
    if (count() == 0) return std::nullopt;
    const MutexLock lock(mutex_);
    const auto next = by_end_.upper_bound(address);
    if (next == by_end_.end() || next->second.block.start > address) return std::nullopt;
    return next->second.block;
  }

 private:
  struct Entry {
    MappedBlock block;
    FileDescriptor file;
  };

  MappedBlocks() { pthread_atfork(Lock, Unlock, CloseInChild); }

  // The handlers of fork pass the lock from one to the next, which the analysis cannot follow.
  static void Lock() ABSL_NO_THREAD_SAFETY_ANALYSIS { Get().mutex_.lock(); }
  static void Unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS { Get().mutex_.unlock(); }
  // The descriptors would keep blocks that the child has dropped.
  static void CloseInChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    Get().by_end_.clear();
    Unlock();
  }

  std::atomic<size_t> count_ = 0;
  Mutex mutex_;
  std::map<const std::byte*, Entry> by_end_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

absl::StatusOr<FileDescriptor> CreateMemoryFile(size_t size) {
  if (MappedBlocks::Get().count() >= SoftLimit(RLIMIT_NOFILE) / 4) {
    return absl::ResourceExhaustedError(
        "it has taken a quarter of the process's descriptors (see `ulimit -n`)");
  }
  if (size > SoftLimit(RLIMIT_FSIZE))  // The kernel would answer with SIGXFSZ.
    return absl::ResourceExhaustedError("it is larger than a file may be (see `ulimit -f`)");
  FileDescriptor file(memfd_create("tensorferry", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || ftruncate(file.get(), static_cast<off_t>(size)) != 0)
    return MappingError(absl::StatusCode::kUnavailable, "create a memfd");
  return file;
}

// Most hosts give a memfd huge pages only by MADV_COLLAPSE, which needs a page in each to begin
// with. They make allocating three times as fast, and a peer's first read takes almost no faults.
void UseHugePages(const FileDescriptor& file, std::byte* start, size_t size) {
  static const bool allowed =
      ReadLine("/sys/kernel/mm/transparent_hugepage/enabled").find("[never]") == std::string::npos;
  const size_t whole = size - size % kHugePageSize;
  if (!allowed || whole == 0) return;
  for (size_t offset = 0; offset < whole; offset += kHugePageSize)
    fallocate(file.get(), 0, static_cast<off_t>(offset), 1);
  madvise(start, whole, kCollapse);
}

// A page that the kernel could not provide later would raise SIGBUS, here or in a peer.
absl::Status AllocatePages(const FileDescriptor& file, size_t size) {
  // A signal undoes the call that it interrupts, so one large call might never end.
  for (size_t offset = 0; offset < size; offset += kHugePageSize) {
    const auto length = static_cast<off_t>(std::min(kHugePageSize, size - offset));
    if (TEMP_FAILURE_RETRY(fallocate(file.get(), 0, static_cast<off_t>(offset), length)) != 0)
      return MappingError(absl::StatusCode::kResourceExhausted, "allocate " + FormatByteSize(size));
  }
  return absl::OkStatus();
}

absl::Status Seal(const FileDescriptor& file) {
  fcntl(file.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE);  // From Linux 5.1.
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
    return absl::OkStatus();
  return MappingError(absl::StatusCode::kUnavailable, "seal a memfd");
}

void WarnOfUnmappable(const absl::Status& cause) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  Log(LogLevel::kWarning,
      "peers cannot map some new memory, so transfers copy it twice: ", cause.message());
}

}  // namespace

absl::StatusOr<MemoryOwner> AllocateMapped(size_t size) {
  if (const uint64_t room = size > kMaxUncheckedSize ? AvailableMemory() : size; size > room)
    return absl::ResourceExhaustedError(FormatByteSize(room) + " of host memory are free");
  const auto page = static_cast<size_t>(getpagesize());
  const size_t mapped_size = std::max(page, (size + page - 1) / page * page);
  FileDescriptor file;
  if (size >= kMinMappedSize) {
    absl::StatusOr<FileDescriptor> created = CreateMemoryFile(mapped_size);
    created.ok() ? void(file = *std::move(created)) : WarnOfUnmappable(created.status());
  }
  std::byte* const start = MapAligned(mapped_size, PROT_READ | PROT_WRITE,
                                      MAP_SHARED | (file.valid() ? 0 : MAP_ANONYMOUS), file.get());
  if (start == nullptr)
    return MappingError(absl::StatusCode::kResourceExhausted, "allocate " + FormatByteSize(size));
  MemoryOwner owner(start, [start, mapped_size](void*) {
    const FileDescriptor closed = MappedBlocks::Get().Remove(start + mapped_size);
    munmap(start, mapped_size);
  });
  if (!file.valid()) return owner;

  UseHugePages(file, start, mapped_size);
  FERRY_RETURN_IF_ERROR(AllocatePages(file, mapped_size));
  madvise(start, mapped_size, kPopulateWrite);
  const absl::Status sealed = Seal(file);
  sealed.ok() ? MappedBlocks::Get().Add(start, mapped_size, std::move(file))
              : WarnOfUnmappable(sealed);
  return owner;
}

std::optional<MappedBlock> FindMapped(const std::byte* address) {
  return MappedBlocks::Get().Find(address);
}

absl::StatusOr<MemoryOwner> MapReadOnly(const MappedKey& key) {
  constexpr absl::StatusCode kUnavailable = absl::StatusCode::kUnavailable;
  // The descriptor may be another file's by now. O_PATH names that file without opening it.
  const std::string path = absl::StrCat("/proc/", key.process, "/fd/", key.descriptor);
  const FileDescriptor named(open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!named.valid()) return MappingError(kUnavailable, "open " + path);
  // On hugetlbfs, a page that its owner gave back could not always be had again.
  struct statfs system {};
  struct stat info {};
  if (fstatfs(named.get(), &system) != 0 || system.f_type != TMPFS_MAGIC ||
      fstat(named.get(), &info) != 0 || !S_ISREG(info.st_mode) || info.st_ino != key.inode) {
    return Error(kUnavailable, path, " is not the peer's memory");
  }
  const FileDescriptor file(
      open(absl::StrCat("/proc/self/fd/", named.get()).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return MappingError(kUnavailable, "open " + path);
  // The size counts only once it is sealed.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &info) != 0 ||
      static_cast<uint64_t>(info.st_size) < key.size) {
    return Error(kUnavailable, path, " could shrink, or has");
  }
  std::byte* const start = MapAligned(key.size, PROT_READ, MAP_SHARED, file.get());
  if (start == nullptr) return MappingError(kUnavailable, "map " + FormatByteSize(key.size));
  // A child would keep the peer's memory from being freed.
  madvise(start, key.size, MADV_DONTFORK);
  madvise(start, key.size, MADV_DONTDUMP);
  return MemoryOwner(start, [size = key.size](void* address) { munmap(address, size); });
}

}  // namespace tensorferry
