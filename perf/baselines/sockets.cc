#include "perf/baselines/sockets.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace tensorferry::baselines {
namespace {

sockaddr_in AddressOf(const std::string& host, int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  if (inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1)
    throw std::runtime_error(host + " is not an IPv4 address");
  return address;
}

// An accepted socket inherits these options.
FileDescriptor OpenSocket() {
  FileDescriptor opened(
      CheckedCall(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot open a socket"));
  const auto set = [&](int level, int option, const auto& value) {
    CheckedCall(setsockopt(opened.get(), level, option, &value, sizeof(value)),
                "cannot set up a socket");
  };
  const timeval limit{.tv_sec = 30, .tv_usec = 0};
  set(SOL_SOCKET, SO_RCVTIMEO, limit);
  set(SOL_SOCKET, SO_SNDTIMEO, limit);
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  return opened;
}

}  // namespace

FileDescriptor Listen(const std::string& host, int port) {
  FileDescriptor listener = OpenSocket();
  const sockaddr_in address = AddressOf(host, port);
  CheckedCall(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
              "cannot bind");
  CheckedCall(listen(listener.get(), 1), "cannot listen");
  return listener;
}

int PortOf(const FileDescriptor& listener) {
  sockaddr_in address{};
  socklen_t size = sizeof(address);
  CheckedCall(getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size),
              "cannot find the port");
  return ntohs(address.sin_port);
}

FileDescriptor Accept(const FileDescriptor& listener) {
  return FileDescriptor(
      CheckedCall(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "cannot accept"));
}

FileDescriptor Connect(const std::string& host, int port) {
  FileDescriptor connection = OpenSocket();
  const sockaddr_in address = AddressOf(host, port);
  CheckedCall(
      connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
      "cannot connect");
  return connection;
}

void SendAll(int socket, std::span<const std::byte> bytes) {
  while (!bytes.empty())
    bytes = bytes.subspan(CheckedCall(send(socket, bytes.data(), bytes.size(), 0), "cannot send"));
}

bool ReceiveAll(int socket, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        CheckedCall(recv(socket, bytes.data(), bytes.size(), 0), "cannot receive");
    if (count == 0) return false;
    bytes = bytes.subspan(count);
  }
  return true;
}

}  // namespace tensorferry::baselines
