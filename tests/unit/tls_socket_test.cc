#include "dataplane/backends/socket/tls_socket.h"

#include <sys/socket.h>

#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

class TlsPair : public testing::Test {
 protected:
  // The first error of either end.
  absl::Status Connect(const std::string& client_key, const std::string& server_key) {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    client_ =
        Must(TlsSocket::Create(FileDescriptor(ends[0]), "who", [=](auto) { return client_key; }));
    server_ =
        Must(TlsSocket::Create(FileDescriptor(ends[1]), "", [=](auto) { return server_key; }));
    for (int round = 0; round < 4; ++round) {
      const absl::StatusOr<bool> client = client_->Handshake();
      const absl::StatusOr<bool> server = server_->Handshake();
      if (!client.ok() || !server.ok()) return client.ok() ? server.status() : client.status();
      if (*client && *server) return absl::OkStatus();
    }
    return absl::DeadlineExceededError("the handshake did not end");
  }

  void ExpectCrossing(TlsSocket& from, TlsSocket& to, size_t size) {
    const Data sent = Pattern(size, size);
    ASSERT_OK(from.Send({}, std::as_bytes(std::span(sent))));
    Data got(size);
    for (MutableBytes room = std::as_writable_bytes(std::span(got)); !room.empty();) {
      ASSERT_OK(from.Flush());
      room = room.subspan(Must(to.Read(room)));
    }
    EXPECT_TRUE(got == sent);
  }

  const std::string key_ = std::string(32, 'k');
  std::unique_ptr<TlsSocket> client_;
  std::unique_ptr<TlsSocket> server_;
};

TEST_F(TlsPair, NeedsTheSameKeyAtBothEnds) {
  EXPECT_THAT(Connect(key_, std::string(32, 'x')), Fails(kUnavailable, "TLS failed"));
  EXPECT_THAT(Connect(key_, ""), Fails(kUnavailable, "TLS failed"));
  ASSERT_OK(Connect(key_, key_));
  EXPECT_EQ(server_->identity(), "who");
}

TEST_F(TlsPair, GoesOnInClearWithoutAStrayByte) {
  ASSERT_OK(Connect(key_, key_));
  client_->GoOnInClear();
  server_->GoOnInClear();
  ExpectCrossing(*client_, *server_, 1 << 20);
  ExpectCrossing(*server_, *client_, 9);
}

TEST_F(TlsPair, ChangesItsKeyAsItGoes) {
  ASSERT_OK(Connect(key_, key_));
  server_->StayEncrypted(64 << 10);
  client_->StayEncrypted(64 << 10, /*bytes_for_each_key=*/40 << 10);
  std::set<ssize_t> sizes_on_the_wire;
  for (int i = 0; i < 100; ++i) {
    std::array<std::byte, 200> bytes{};
    ASSERT_OK(client_->Send({}, Bytes(bytes).first(8)));
    sizes_on_the_wire.insert(recv(server_->fd(), bytes.data(), bytes.size(), MSG_PEEK));
    EXPECT_EQ(Must(server_->Read(bytes)), 8);
  }
  EXPECT_THAT(sizes_on_the_wire, testing::SizeIs(2)) << "some should follow a KeyUpdate";
  ExpectCrossing(*client_, *server_, 1 << 20);
  ExpectCrossing(*server_, *client_, 1 << 20);
}

TEST_F(TlsPair, RefusesAnAlteredByte) {
  ASSERT_OK(Connect(key_, key_));
  server_->StayEncrypted(64 << 10);
  client_->StayEncrypted(64 << 10);
  std::array<std::byte, 200> bytes{};
  ASSERT_OK(client_->Send({}, Bytes(bytes).first(8)));
  const ssize_t size = recv(server_->fd(), bytes.data(), bytes.size(), 0);
  bytes[6] ^= std::byte{1};
  ASSERT_EQ(send(client_->fd(), bytes.data(), size, 0), size);
  EXPECT_THAT(server_->Read(bytes), Fails(kUnavailable, "TLS failed"));
}

}  // namespace
}  // namespace tensorferry
