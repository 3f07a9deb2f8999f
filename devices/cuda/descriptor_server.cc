#include "devices/cuda/descriptor_server.h"

#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <system_error>
#include <thread>

#include "base/exhaustion.h"
#include "base/net/child_sockets.h"
#include "devices/cuda/context.h"

namespace tensorferry {
namespace {

constexpr timeval kSocketTimeout = {3, 0};

absl::Status SocketError(const char* action) {
  return Error(absl::StatusCode::kUnavailable, "cannot ", action, ": ",
               std::generic_category().message(errno));
}

template <typename Call>
ssize_t Uninterrupted(Call call) {
  return TEMP_FAILURE_RETRY(call());
}

// An abstract name, so that no file is left behind.
sockaddr_un AddressOf(uint64_t process) {
  sockaddr_un address{AF_UNIX, {}};
  std::ranges::copy(absl::StrCat("tensorferry-gpu-", process), &address.sun_path[1]);
  return address;
}

void LimitWaits(const FileDescriptor& socket) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket.get(), SOL_SOCKET, option, &kSocketTimeout, sizeof(kSocketTimeout));
  }
}

// One byte, with room for one descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

// One for the process, never destroyed.
class DescriptorServer {
 public:
  absl::Status Offer(GpuExport& exported) {
    const MutexLock lock(mutex_);
    if (!listener_.valid()) FERRY_RETURN_IF_ERROR(Start(exported.process));
    GpuExport& known = offered_[exported.start];
    if (known.id != exported.id) {
      known = exported;
      const std::string secret = RandomBytes(known.handle.size());
      std::memcpy(known.handle.data(), secret.data(), secret.size());
    }
    exported = known;
    return absl::OkStatus();
  }

 private:
  absl::Status Start(uint64_t process) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    FileDescriptor listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
    const sockaddr_un address = AddressOf(process);
    if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0) {
      return SocketError("listen on a Unix socket");
    }
    CloseInChildren(listener.get());
    FERRY_RETURN_IF_ERROR(CatchExhaustion(
        [&] { std::thread(&DescriptorServer::Run, this, listener.get()).detach(); }));
    listener_ = std::move(listener);
    return absl::OkStatus();
  }

  [[noreturn]] void Run(int listener) {
    pthread_setname_np(pthread_self(), "ferry-export");
    while (true) {
      const FileDescriptor client(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
      client.valid() ? Answer(client) : std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  bool WasOffered(const GpuExport& asked) {
    const MutexLock lock(mutex_);
    const auto found = offered_.find(asked.start);
    return found != offered_.end() && std::memcmp(&found->second, &asked, sizeof(asked)) == 0;
  }

  // Refuses by closing the connection.
  void Answer(const FileDescriptor& client) {
    ucred peer{};
    socklen_t size = sizeof(peer);
    if (getsockopt(client.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
        peer.uid != geteuid()) {
      return;
    }
    LimitWaits(client);
    GpuExport asked{};
    if (Uninterrupted([&] { return recv(client.get(), &asked, sizeof(asked), 0); }) !=
            sizeof(asked) ||
        !WasOffered(asked)) {
      return;
    }
    const FileDescriptor descriptor = ExportDescriptor(asked);
    if (!descriptor.valid()) return;
    DescriptorMessage message;
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    const int number = descriptor.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
    Uninterrupted([&] { return sendmsg(client.get(), &message.header, MSG_NOSIGNAL); });
  }

  static FileDescriptor ExportDescriptor(const GpuExport& asked) {
    const std::optional<GpuAllocation> allocation = CudaAllocationAt(HostPointer(asked.start));
    if (!allocation || allocation->id != asked.id) return {};
    const CudaScope scope(PrimaryContextOf(allocation->gpu).get());
    CUmemGenericAllocationHandle handle = 0;
    if (Cuda().cuMemRetainAllocationHandle(&handle, allocation->range.data()) != CUDA_SUCCESS) {
      return {};
    }
    int descriptor = -1;
    Cuda().cuMemExportToShareableHandle(&descriptor, handle,
                                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    Cuda().cuMemRelease(handle);
    return FileDescriptor(descriptor);
  }

  Mutex mutex_;
  FileDescriptor listener_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, GpuExport> offered_ ABSL_GUARDED_BY(mutex_);  // The latest at each address.
};

}  // namespace

absl::Status OfferDescriptor(GpuExport& exported) {
  static auto* const server = new DescriptorServer;
  return server->Offer(exported);
}

absl::StatusOr<FileDescriptor> RequestDescriptor(const GpuExport& exported) {
  const FileDescriptor server(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  LimitWaits(server);
  const sockaddr_un address = AddressOf(exported.process);
  DescriptorMessage message;
  if (Uninterrupted([&] {
        return connect(server.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address));
      }) != 0 ||
      Uninterrupted([&] { return send(server.get(), &exported, sizeof(exported), MSG_NOSIGNAL); }) <
          0 ||
      Uninterrupted([&] { return recvmsg(server.get(), &message.header, MSG_CMSG_CLOEXEC); }) < 0) {
    return SocketError("reach the peer's Unix socket");
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) {
    return absl::UnavailableError("the peer did not hand its memory over");
  }
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(descriptor));
  return FileDescriptor(descriptor);
}

}  // namespace tensorferry
