#include "control/security/socket_owners.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/match.h"

#include "base/exhaustion.h"
#include "base/net/child_sockets.h"
#include "base/status.h"

namespace tensorferry {
namespace {

constexpr char kRemedy[] =
    "; to work across users, give both ends one TENSORFERRY_TOKEN, or --insecure";

bool IsTrusted(uid_t user) { return user == 0 || user == geteuid(); }

}  // namespace

absl::Status OwnersUnknown() {
  return absl::FailedPreconditionError(
      "this kernel does not say which user owns a socket (it lacks tcp_diag), so other users "
      "cannot be kept out; set TENSORFERRY_TOKEN, or if there are none, TENSORFERRY_INSECURE=1");
}

absl::StatusOr<SocketOwners> SocketOwners::Open() {
  FileDescriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel.valid()) {
    const bool ran_out = errno == EMFILE || errno == ENFILE || errno == ENOMEM;
    return ran_out ? ExhaustionError(errno) : OwnersUnknown();
  }
  CloseInChildren(kernel.get());
  return SocketOwners(std::move(kernel));
}

absl::Status SocketOwners::CheckListener(const HostPort& address) {
  FERRY_ASSIGN_OR_RETURN(const std::optional<uid_t> user, Find(address, {}, TCP_LISTEN));
  if (!user) return absl::UnavailableError("Connection refused");
  if (IsTrusted(*user)) return absl::OkStatus();
  return Error(absl::StatusCode::kUnauthenticated, "it belongs to another user (uid ", *user, ")",
               kRemedy);
}

absl::Status SocketOwners::CheckCaller(const HostPort& caller, const HostPort& server) {
  // In any later state the caller may have closed its socket, which the kernel then lists as
  // root's.
  FERRY_ASSIGN_OR_RETURN(const std::optional<uid_t> user, Find(caller, server, TCP_ESTABLISHED));
  if (user && IsTrusted(*user)) return absl::OkStatus();
  return Error(absl::StatusCode::kUnauthenticated, "it takes calls only from its own user (uid ",
               geteuid(), ")", kRemedy);
}

absl::StatusOr<std::optional<uid_t>> SocketOwners::Find(const HostPort& local,
                                                        const HostPort& remote, int state) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question{};
  question.header.nlmsg_len = sizeof(question);
  question.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  question.header.nlmsg_flags = NLM_F_REQUEST;
  const int family = absl::StrContains(local.host, ':') ? AF_INET6 : AF_INET;
  question.body.sdiag_family = family;
  question.body.sdiag_protocol = IPPROTO_TCP;
  question.body.idiag_states = 1U << state;
  inet_diag_sockid& id = question.body.id;
  id.idiag_sport = htons(local.port);
  id.idiag_dport = htons(remote.port);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  if (inet_pton(family, local.host.c_str(), id.idiag_src) != 1 ||
      (!remote.host.empty() && inet_pton(family, remote.host.c_str(), id.idiag_dst) != 1)) {
    return std::nullopt;
  }

  struct {
    nlmsghdr header;
    union {
      inet_diag_msg found;
      nlmsgerr failure;
    };
  } answer{};
  // The kernel has answered by the time that the question is sent.
  if (send(kernel_.get(), &question, sizeof(question), 0) < 0 ||
      recv(kernel_.get(), &answer, sizeof(answer), MSG_DONTWAIT) < 0) {
    return ErrnoError("cannot ask which user owns a socket");
  }
  if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    if (answer.failure.error == -ENOENT) return std::nullopt;
    return answer.failure.error == -ENOMEM ? ExhaustionError(ENOMEM) : OwnersUnknown();
  }
  // Without such a connection, the kernel gives the listener that would take it.
  if (answer.found.idiag_state != state) return std::nullopt;
  return answer.found.idiag_uid;
}

}  // namespace tensorferry
