// No tensor crosses gRPC. Every control connection goes through a proxy that reads its frames.

#include <arpa/inet.h>
#include <poll.h>

#include <array>
#include <atomic>
#include <list>

#include "base/net/network.h"
#include "base/system.h"
#include "tests/cluster/local_cluster.h"

namespace tensorferry {
namespace {

struct Traffic {
  std::atomic<int64_t> bytes = 0;
  std::atomic<int> calls = 0;
};

class CountingProxy {
 public:
  explicit CountingProxy(Traffic& traffic) : traffic_(traffic) {
    sockaddr_in address = Loopback(0);
    socklen_t size = sizeof(address);
    EXPECT_EQ(bind(listener_.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    listen(listener_.get(), 16);
    getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&address), &size);
    address_ = absl::StrCat("127.0.0.1:", ntohs(address.sin_port));
  }

  const std::string& address() const { return address_; }

  void ForwardTo(const std::string& target) {
    thread_ = std::jthread(
        [this, port = Must(HostPort::Parse(target, 0)).port](const std::stop_token& stop) {
          std::list<std::jthread> connections;
          while (!stop.stop_requested()) {
            pollfd incoming{listener_.get(), POLLIN, 0};
            if (poll(&incoming, 1, 20) != 1) continue;
            connections.emplace_back(
                [this, port, client = FileDescriptor(accept(listener_.get(), nullptr, nullptr))](
                    const std::stop_token& ending) { Relay(client.get(), port, ending); });
          }
        });
  }

 private:
  static sockaddr_in Loopback(int port) {
    return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  }

  void Relay(int client, int port, const std::stop_token& stop) {
    const FileDescriptor server(socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in target = Loopback(port);
    if (connect(server.get(), reinterpret_cast<const sockaddr*>(&target), sizeof(target)) != 0)
      return;
    Data from_client;
    size_t next_frame = 24;  // After HTTP/2's preface.
    std::array<pollfd, 2> ends = {{{client, POLLIN, 0}, {server.get(), POLLIN, 0}}};
    while (!stop.stop_requested()) {
      if (poll(ends.data(), ends.size(), 20) <= 0) continue;
      const size_t from = ends[0].revents != 0 ? 0 : 1;
      std::array<uint8_t, 4096> buffer{};
      const ssize_t count = read(ends[from].fd, buffer.data(), buffer.size());
      if (count <= 0) return;
      traffic_.bytes += count;
      if (from == 0) from_client.insert(from_client.end(), buffer.begin(), buffer.begin() + count);
      while (next_frame + 9 <= from_client.size()) {
        const uint8_t* header = &from_client[next_frame];
        if (header[3] == 1) ++traffic_.calls;  // A client's HEADERS frame starts a call.
        next_frame += 9 + (header[0] << 16 | header[1] << 8 | header[2]);
      }
      send(ends[1 - from].fd, buffer.data(), count, MSG_NOSIGNAL);
    }
  }

  Traffic& traffic_;
  const FileDescriptor listener_{socket(AF_INET, SOCK_STREAM, 0)};
  std::string address_;
  std::jthread thread_;
};

class Planes : public LocalCluster, public testing::WithParamInterface<Transport> {};

TEST_P(Planes, GrpcTrafficDoesNotGrowWithTensorsAndTransfersMakeNoCall) {
  RestartMaster({.heartbeat_interval = absl::Minutes(10)});
  Traffic traffic;
  std::array<CountingProxy, 3> proxies = {CountingProxy(traffic), CountingProxy(traffic),
                                          CountingProxy(traffic)};
  proxies[0].ForwardTo(master_.address());
  const auto start = [&](const char* name, CountingProxy& proxy) {
    const ReservedPort port;
    proxy.ForwardTo(port.address());
    return StartWorker(name, {.master = proxies[0].address(),
                              .transport = GetParam(),
                              .listen = port.address(),
                              .advertise = proxy.address()});
  };
  Worker a = start("a/0", proxies[1]);
  Worker b = start("b/0", proxies[2]);
  Session from = Must(a.Join("s"));
  Session to = Must(b.Join("s"));
  const int calls_before_link = traffic.calls;
  ExpectTransfer(from, "b/0", to, 8);
  const int calls = traffic.calls;
  ASSERT_GT(calls, calls_before_link) << "the proxies should see the link being set up";

  for (size_t size : {8, 1 << 10, 1 << 20, 32 << 20}) {
    const int64_t bytes = traffic.bytes;
    for (int i = 0; i < (size < (1 << 20) ? 200 : 2); ++i) {
      ExpectTransfer(from, "b/0", to, size);
      ExpectTransfer(to, "a/0", from, size);
    }
    // HTTP/2 may still be settling its windows and settings.
    EXPECT_LT(traffic.bytes - bytes, 200) << size;
  }
  EXPECT_EQ(traffic.calls, calls);

  const Data data = Pattern(1 << 20, 1);
  const int64_t bytes_before_graph = traffic.bytes;
  Graph graph;
  const std::string x = graph.Placeholder(DType::kUInt8);
  const std::string y = graph.Concat({x, graph.Constant(View(data))}, 0, {.device = "b/0"});
  ASSERT_OK(from.Extend(graph));
  ASSERT_OK(from.Run({{x, View(data)}}, {y}));
  const Callable callable = Must(from.MakeCallable({{x}, {y}}));
  const int calls_before_steps = traffic.calls;
  for (int i = 0; i < 20; ++i) {
    ASSERT_OK(callable.Run({View(data)}).Wait());
    ASSERT_OK(from.Run({{x, View(data)}}, {y}));
  }
  EXPECT_EQ(traffic.calls, calls_before_steps);
  EXPECT_LT(traffic.bytes - bytes_before_graph, 16 << 10);
}

INSTANTIATE_TEST_SUITE_P(Over, Planes, testing::Values(Transport::kShm, Transport::kTcp),
                         [](const auto& info) { return std::string(NameOf(info.param)); });

}  // namespace
}  // namespace tensorferry
