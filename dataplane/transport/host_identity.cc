#include "dataplane/transport/host_identity.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/system.h"

namespace tensorferry {

v1::HostIdentity ThisHost() {
  const auto namespace_id = [](const char* path) -> uint64_t {
    struct stat info {};
    return stat(path, &info) == 0 ? info.st_ino : 0;
  };
  v1::HostIdentity host;
  host.set_boot_id(ReadLine("/proc/sys/kernel/random/boot_id"));
  host.set_ipc_namespace(namespace_id("/proc/thread-self/ns/ipc"));
  host.set_pid_namespace(namespace_id("/proc/thread-self/ns/pid"));
  host.set_network_namespace(namespace_id("/proc/thread-self/ns/net"));
  host.set_user(geteuid());
  return host;
}

std::string WhyNotSameHost(const v1::HostIdentity& a, const v1::HostIdentity& b) {
  if (a.boot_id() != b.boot_id()) return "the workers are on different hosts";
  if (a.ipc_namespace() != b.ipc_namespace()) return "the workers are in different IPC namespaces";
  if (a.pid_namespace() != b.pid_namespace()) return "the workers are in different PID namespaces";
  if (a.network_namespace() != b.network_namespace()) {
    return "the workers are in different network namespaces, so one could not wake the other";
  }
  return a.user() == b.user() ? "" : "the workers run as different users";
}

}  // namespace tensorferry
