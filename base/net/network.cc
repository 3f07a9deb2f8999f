#include "base/net/network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

#include "base/status.h"
#include "base/system.h"
#include "base/text.h"

namespace tensorferry {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<AddressList> LookUp(const std::string& host, int port, int flags = 0) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
      error != 0) {
    return Error(absl::StatusCode::kUnavailable, "cannot resolve the host ", Quoted(host), ": ",
                 gai_strerror(error));
  }
  return AddressList(found, freeaddrinfo);
}

const addrinfo& Preferred(const AddressList& list) {
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) return *entry;
  }
  return *list;
}

// Empty for anything but IPv4 and IPv6.
std::string Numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) {
    return "";
  }
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

bool IsHostCharacter(char c) { return absl::ascii_isalnum(c) || absl::StrContains(".-_:%", c); }

absl::Status CannotListen(const HostPort& address) {
  return ErrnoError(absl::StrCat("cannot listen on ", address.ToString()));
}

HostPort AddressOf(int socket, decltype(&getsockname) ask) {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } address{};
  socklen_t size = sizeof(address);
  std::array<char, INET6_ADDRSTRLEN> host{};
  if (ask(socket, &address.any, &size) != 0) return {};
  if (address.any.sa_family == AF_INET) {
    inet_ntop(AF_INET, &address.v4.sin_addr, host.data(), host.size());
    return {host.data(), ntohs(address.v4.sin_port)};
  }
  if (address.any.sa_family != AF_INET6) return {};
  inet_ntop(AF_INET6, &address.v6.sin6_addr, host.data(), host.size());
  return {PlainHost(host.data()), ntohs(address.v6.sin6_port)};
}

}  // namespace

absl::StatusOr<HostPort> HostPort::Parse(std::string_view text, int default_port,
                                         const std::string& default_host) {
  const auto bad = [&](const char* why) {
    return Invalid(Quoted(text), " is not an address: ", why, "; write HOST:PORT");
  };
  absl::string_view rest = absl::StripAsciiWhitespace(Absl(text));
  for (const char* scheme : {"tcp://", "grpc://", "http://"}) absl::ConsumePrefix(&rest, scheme);
  absl::ConsumeSuffix(&rest, "/");
  if (rest.empty()) return bad("it is empty");

  absl::string_view host = rest;
  HostPort result{.host = default_host, .port = default_port};
  const size_t colon = rest.rfind(':');
  if (colon != absl::string_view::npos &&
      (colon == rest.find(':') || absl::EndsWith(rest.substr(0, colon), "]"))) {
    host = rest.substr(0, colon);
    if (!absl::SimpleAtoi(rest.substr(colon + 1), &result.port) || result.port < 0 ||
        result.port > 65535) {
      return bad("the port must be a number from 0 to 65535");
    }
  } else if (std::all_of(rest.begin(), rest.end(), absl::ascii_isdigit)) {
    return Parse(absl::StrCat(":", rest), default_port, default_host);
  }
  if (absl::ConsumePrefix(&host, "[") && !absl::ConsumeSuffix(&host, "]")) {
    return bad("a bracket is not closed");
  }
  if (!std::all_of(host.begin(), host.end(), IsHostCharacter)) return bad("the host is malformed");
  if (!host.empty()) result.host = std::string(host);
  return result;
}

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<HostPort> Resolve(const HostPort& address) {
  FERRY_ASSIGN_OR_RETURN(const AddressList list, LookUp(address.host, address.port));
  return HostPort{Numeric(Preferred(list).ai_addr), address.port};
}

absl::StatusOr<std::vector<HostPort>> ResolveAll(const HostPort& address) {
  FERRY_ASSIGN_OR_RETURN(const AddressList list, LookUp(address.host, address.port));
  std::vector<HostPort> all;
  for (const bool ipv4 : {true, false}) {
    for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
      if ((entry->ai_family == AF_INET) != ipv4) continue;
      all.push_back({Numeric(entry->ai_addr), address.port});
    }
  }
  return all;
}

bool IsNumeric(const std::string& host) { return LookUp(host, /*port=*/0, AI_NUMERICHOST).ok(); }

std::string HostName() {
  std::array<char, NI_MAXHOST> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string FullHostName() {
  const absl::StatusOr<AddressList> list = LookUp(HostName(), /*port=*/0, AI_CANONNAME);
  return list.ok() && (*list)->ai_canonname != nullptr ? (*list)->ai_canonname : HostName();
}

absl::StatusOr<FileDescriptor> Bind(const HostPort& address, ReuseAddress reuse) {
  FERRY_ASSIGN_OR_RETURN(const AddressList list, LookUp(address.host, address.port));
  const addrinfo& local = Preferred(list);
  FileDescriptor bound(socket(local.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int flag = reuse == ReuseAddress::kYes ? 1 : 0;
  setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &flag, sizeof(flag));
  if (bind(bound.get(), local.ai_addr, local.ai_addrlen) == 0) return bound;
  return CannotListen(address);
}

absl::StatusOr<FileDescriptor> Listen(const HostPort& address) {
  FERRY_ASSIGN_OR_RETURN(FileDescriptor bound, Bind(address, ReuseAddress::kYes));
  if (listen(bound.get(), SOMAXCONN) == 0) return bound;
  return CannotListen(address);
}

absl::StatusOr<FileDescriptor> ListenOnBothFamilies(const HostPort& address) {
  if (address.host == "0.0.0.0" && ReadLine("/proc/sys/net/ipv6/bindv6only") == "0") {
    if (auto both = Listen({"::", address.port}); both.ok()) return both;
  }
  return Listen(address);
}

absl::Status CheckCanListen(const HostPort& address, ReuseAddress reuse) {
  return Bind(address, reuse).status();
}

HostPort LocalAddress(int socket) { return AddressOf(socket, getsockname); }

HostPort RemoteAddress(int socket) { return AddressOf(socket, getpeername); }

uint64_t SocketInode(int fd) {
  struct stat info {};
  // The number may be another thread's by now, which the thread sanitizer forbids for fstat.
  return fstatat(fd, "", &info, AT_EMPTY_PATH) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

void ResetConnection(int socket) {
  sockaddr nowhere{};
  nowhere.sa_family = AF_UNSPEC;
  // The thread sanitizer would take libc's connect for the making of a new descriptor.
  if (syscall(SYS_connect, socket, &nowhere, sizeof(nowhere)) == 0) return;
  const linger reset = {1, 0};
  setsockopt(socket, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
  shutdown(socket, SHUT_RDWR);
}

std::string PlainHost(std::string_view host) {
  constexpr std::string_view kMapped = "::ffff:";
  if (host.starts_with(kMapped) && host.find('.') != std::string_view::npos) {
    host.remove_prefix(kMapped.size());
  }
  return std::string(host.substr(0, host.find('%')));
}

absl::StatusOr<FileDescriptor> BeginConnecting(const HostPort& address,
                                               const std::string& from_host) {
  FERRY_ASSIGN_OR_RETURN(const AddressList list,
                         LookUp(address.host, address.port, AI_NUMERICHOST));
  FileDescriptor result(socket(list->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (result.valid() && !from_host.empty()) {
    FERRY_ASSIGN_OR_RETURN(const AddressList from, LookUp(from_host, /*port=*/0, AI_NUMERICHOST));
    // Otherwise each connection would need a port that no other has, whatever their peers.
    const int on = 1;
    setsockopt(result.get(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof(on));
    if (bind(result.get(), from->ai_addr, from->ai_addrlen) != 0)
      return ErrnoError(absl::StrCat("cannot connect from ", from_host));
  }
  if (result.valid() &&
      (connect(result.get(), list->ai_addr, list->ai_addrlen) == 0 || errno == EINPROGRESS)) {
    return result;
  }
  return ErrnoError(absl::StrCat("cannot connect to ", address.ToString()));
}

bool IsLoopback(const std::string& address) {
  return absl::StartsWith(address, "127.") || address == "::1";
}

bool IsWildcard(const std::string& address) { return address == "0.0.0.0" || address == "::"; }

std::vector<NetworkInterface> ListInterfaces() {
  std::vector<NetworkInterface> result;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return result;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    NetworkInterface found{entry->ifa_name, Numeric(entry->ifa_addr)};
    if (found.address.empty() || (entry->ifa_flags & IFF_UP) == 0) continue;
    found.label = std::exchange(found.name, found.name.substr(0, found.name.find(':')));
    found.netmask = Numeric(entry->ifa_netmask);
    if (!absl::SimpleAtoi(ReadLine("/sys/class/net/" + found.name + "/speed"), &found.megabits) ||
        found.megabits < 0) {
      found.megabits = 0;
    }
    result.push_back(std::move(found));
  }
  freeifaddrs(list);
  return result;
}

bool IsOnSubnet(const NetworkInterface& interface, const std::string& host) {
  const int family = absl::StrContains(interface.address, ':') ? AF_INET6 : AF_INET;
  std::array<uint8_t, sizeof(in6_addr)> own{};
  auto other = own;
  auto mask = own;
  if (inet_pton(family, PlainHost(interface.address).c_str(), own.data()) != 1 ||
      inet_pton(family, PlainHost(host).c_str(), other.data()) != 1 ||
      inet_pton(family, interface.netmask.c_str(), mask.data()) != 1) {
    return false;
  }
  for (size_t i = 0; i < mask.size(); ++i) {
    if (((own[i] ^ other[i]) & mask[i]) != 0) return false;
  }
  return true;
}

absl::StatusOr<NetworkInterface> RouteTo(const std::string& host) {
  FERRY_ASSIGN_OR_RETURN(const AddressList list, LookUp(host, /*port=*/1));
  const addrinfo& target = Preferred(list);
  // Connecting a datagram socket only consults the routing table.
  const FileDescriptor probe(socket(target.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage local{};
  socklen_t size = sizeof(local);
  if (connect(probe.get(), target.ai_addr, target.ai_addrlen) != 0 ||
      getsockname(probe.get(), reinterpret_cast<sockaddr*>(&local), &size) != 0) {
    return ErrnoError(absl::StrCat("no route to ", Quoted(host)));
  }
  const std::string address = Numeric(reinterpret_cast<sockaddr*>(&local));
  for (NetworkInterface& interface : ListInterfaces()) {
    if (interface.address == address) return std::move(interface);
  }
  return Error(absl::StatusCode::kUnavailable, "no interface has the address ", address,
               ", from which ", Quoted(host), " is reached");
}

std::string RemarkOnInterface(const NetworkInterface& used,
                              const std::vector<NetworkInterface>& all) {
  const NetworkInterface* fastest = &used;
  for (const NetworkInterface& other : all) {
    if (other.megabits > fastest->megabits) fastest = &other;
  }
  if (used.megabits == 0 || fastest == &used) return "";
  return absl::StrCat(fastest->name, " (", fastest->megabits, " Mbit/s) is faster than ", used.name,
                      " (", used.megabits, " Mbit/s) but is not the data interface");
}

}  // namespace tensorferry
