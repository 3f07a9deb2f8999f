// UCX pairs the endpoints of two UCP workers by counting them, so a handshake that only one end
// carries out must not shift the later ones. No worker can be stopped at that point, so this
// drives the back end itself.

#include "dataplane/transport/backend.h"
#include "tests/rdma/rdma_fixture.h"

namespace tensorferry {
namespace {

struct ProbeOutcome : Connection::Listener {
  void OnPacket(Bytes /*packet*/) override {}
  void OnChunk(const ChunkHeader& /*header*/, Bytes /*data*/) override {}
  void OnSendDone() override { status = status.value_or(absl::OkStatus()); }
  void OnConnectionFailed(const absl::Status& failure) override { status = failure; }

  std::optional<absl::Status> status;
};

class EndpointPairing : public SoftRoce {
 protected:
  struct End {
    std::shared_ptr<RemoteConnection> connection;
    std::shared_ptr<ProbeOutcome> probe = std::make_shared<ProbeOutcome>();
  };

  void TearDown() override {
    EXPECT_TRUE(EventuallyLocked([&] {
      return std::ranges::all_of(backends_, [](auto& each) { return each.second->idle(); });
    }));
    engine_.Stop();
    const ProgressEngine::Lock lock(engine_);
    backends_.clear();
    SoftRoce::TearDown();
  }

  template <typename Condition>
  bool EventuallyLocked(Condition condition) {
    return Eventually([&] {
      const ProgressEngine::Lock lock(engine_);
      return condition();
    });
  }

  TransportBackend& BackendOf(const std::string& worker) {
    std::unique_ptr<TransportBackend>& backend = backends_[worker];
    if (backend != nullptr) return *backend;
    const BackendFactory& rdma =
        std::ranges::find(RegisteredBackends(), Transport::kRdma, &RegisteredBackend::kind)
            ->factory;
    backend = Must(rdma.create(engine_, {.interfaces = {}, .rdma = {.devices = {"rxe0"}}}));
    return *backend;
  }

  End Open(const std::string& worker, const std::string& peer) {
    const std::string ours = BackendOf(worker).Describe();
    const std::string theirs = BackendOf(peer).Describe();
    const LinkRole role = worker < peer ? LinkRole::kDialled : LinkRole::kAnswered;
    const ProgressEngine::Lock lock(engine_);
    End end{Must(BackendOf(worker).Open(
                     {role, {worker, ours}, {peer, theirs}, std::chrono::minutes(1), false}))
                .connection};
    end.connection->set_listener(end.probe);
    return end;
  }

  void Connect(const End& end, const End& to) {
    const ProgressEngine::Lock lock(engine_);
    EXPECT_OK(end.connection->Connect(to.connection->address()));
  }

  void ExpectToConnect(const End& one, const End& other) {
    Connect(one, other);
    Connect(other, one);
    EXPECT_TRUE(EventuallyLocked([&] { return one.probe->status && other.probe->status; }));
    const ProgressEngine::Lock lock(engine_);
    EXPECT_EQ(one.probe->status, absl::OkStatus());
    EXPECT_EQ(other.probe->status, absl::OkStatus());
  }

  void Close(std::initializer_list<End*> ends) {
    const ProgressEngine::Lock lock(engine_);
    for (End* end : ends) std::exchange(end->connection, nullptr)->Close([] {});
  }

  ProgressEngine engine_;
  std::map<std::string, std::unique_ptr<TransportBackend>> backends_;
};

TEST_F(EndpointPairing, ConnectionWorksAfterOneThatOnlyOneEndMade) {
  End a = Open("a", "b");
  End b = Open("b", "a");
  Connect(a, b);
  // Connections to a third worker keep the UCP workers alive. UCX's request for the lone endpoint
  // arrives while they are probed.
  End a_to_c = Open("a", "c");
  End c_to_a = Open("c", "a");
  ExpectToConnect(a_to_c, c_to_a);
  End b_to_c = Open("b", "c");
  End c_to_b = Open("c", "b");
  ExpectToConnect(b_to_c, c_to_b);
  Close({&a, &b});

  a = Open("a", "b");
  b = Open("b", "a");
  ExpectToConnect(a, b);
  Close({&a, &b, &a_to_c, &c_to_a, &b_to_c, &c_to_b});
}

}  // namespace
}  // namespace tensorferry
