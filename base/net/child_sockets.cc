#include "base/net/child_sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"

#include "base/mutex.h"
#include "base/net/network.h"

namespace tensorferry {
namespace {

struct Registry {
  Mutex mutex;
  // By descriptor. The inode tells a socket from whatever took its number later.
  std::map<int, uint64_t> inodes ABSL_GUARDED_BY(mutex);
};

// Never destroyed: a thread may fork while the process exits.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

bool Listens(int fd) {
  int listens = 0;
  socklen_t size = sizeof(listens);
  return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) == 0 && listens != 0;
}

bool IsStream(int fd) {
  int type = 0;
  socklen_t size = sizeof(type);
  return getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_STREAM;
}

std::vector<int> ListDescriptors() {
  std::vector<int> all;
  DIR* folder = opendir("/proc/self/fd");
  if (folder == nullptr) return all;
  while (const dirent* entry = readdir(folder)) {
    if (int fd = -1; absl::SimpleAtoi(entry->d_name, &fd)) all.push_back(fd);
  }
  closedir(folder);
  return all;
}

// UCX and libevent do not report the connections that they accept. This finds them by their local
// address, which is their listener's.
void AddAccepted(const std::vector<HostPort>& listeners, std::vector<int>& sockets) {
  if (listeners.empty()) return;
  for (const int fd : ListDescriptors()) {
    if (!IsStream(fd) || Listens(fd)) continue;
    const HostPort local = LocalAddress(fd);
    const auto accepted_it = [&](const HostPort& listener) {
      return local.port == listener.port &&
             (local.host == listener.host || IsWildcard(listener.host));
    };
    if (std::ranges::any_of(listeners, accepted_it)) sockets.push_back(fd);
  }
}

// The three handlers of fork. They pass the lock from one to the next, which the analysis cannot
// follow. The last runs in the child, which has one thread.
void LockBeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.lock(); }
void UnlockInParent() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.unlock(); }
void CloseSocketsInChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  std::vector<int> sockets;
  std::vector<HostPort> listeners;
  for (const auto& [fd, inode] : std::exchange(TheRegistry().inodes, {})) {
    if (SocketInode(fd) != inode) continue;
    sockets.push_back(fd);
    if (Listens(fd)) listeners.push_back(LocalAddress(fd));
  }
  TheRegistry().mutex.unlock();
  AddAccepted(listeners, sockets);
  // The descriptors stay in use, since the child's copies of our objects still refer to them.
  const FileDescriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const int fd : sockets) nothing.valid() ? dup3(nothing.get(), fd, O_CLOEXEC) : close(fd);
}

}  // namespace

void CloseInChildren(int socket) {
  Registry& registry = TheRegistry();
  [[maybe_unused]] static const int registered =
      pthread_atfork(LockBeforeFork, UnlockInParent, CloseSocketsInChild);
  const uint64_t inode = SocketInode(socket);
  if (inode == 0) return;
  const MutexLock lock(registry.mutex);
  // posix_spawn and system run no handlers of fork.
  if (std::exchange(registry.inodes[socket], inode) != inode) fcntl(socket, F_SETFD, FD_CLOEXEC);
}

std::vector<int> ListListeners() {
  std::vector<int> listeners = ListDescriptors();
  std::erase_if(listeners, [](int fd) { return !Listens(fd); });
  return listeners;
}

}  // namespace tensorferry
