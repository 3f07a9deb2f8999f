// A worker's runtime and data plane with no master, so that a test decides what it knows and when.
#pragma once

#include "control/worker/worker_server.h"
#include "devices/host/host_device.h"
#include "runtime/rendezvous/receive_operation.h"
#include "runtime/session/session_manager.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {

class Node {
 public:
  using OpenTransports = std::function<Transports(ProgressEngine&)>;

  static Transports RealTransports(ProgressEngine& engine) {
    return Must(Transports::Open(engine, Transport::kAuto, {{Must(RouteTo("127.0.0.1"))}}));
  }

  static std::string Secret(uint64_t target, uint64_t dialler) {
    return LinkSecret(absl::StrCat(target), dialler);
  }

  // It has two devices, and its handle in the one session is its incarnation.
  Node(const WorkerName& name, uint64_t incarnation, const OpenTransports& open = RealTransports,
       std::optional<double> cpu_quota = {})
      : engine(std::make_shared<ProgressEngine>(cpu_quota)),
        links_(*engine, open(*engine), {1024, 1 << 20, std::chrono::seconds(4)}),
        sessions(engine, rendezvous_, DeviceManager(name, {MakeHostDevice(0), MakeHostDevice(1)})) {
    EXPECT_OK(server_.Start({std::bind_front(&LinkManager::Accept, &links_), nullptr}));
    member.set_id(incarnation);
    v1::Worker& worker = *member.mutable_worker();
    worker.set_name(name.ToString());
    worker.set_incarnation(incarnation);
    worker.set_address(server_.address().ToString());
    member.set_name(worker.name());
    for (const char* device : {"/device:CPU:0", "/device:CPU:1"}) worker.add_devices(device);
    const ProgressEngine::Lock lock(*engine);
    links_.Start(
        {worker.name(), incarnation, worker.address()},
        [incarnation](uint64_t dialler) { return Secret(incarnation, dialler); },
        std::bind_front(&WorkerServer::DialLink, &server_), rendezvous_);
  }

  ~Node() {
    Leave();
    links_.Shutdown();
    server_.Stop();
    engine->Stop();
  }

  void Learn(const std::vector<v1::Member>& members, uint64_t version = 1) {
    v1::SessionUpdate session;
    session.set_version(version);
    session.mutable_members()->Add(members.begin(), members.end());
    for (v1::Member& other : *session.mutable_members()) {
      if (other.link_secret().empty()) other.set_link_secret(Secret(other.id(), member.id()));
    }
    const ProgressEngine::Lock lock(*engine);
    EXPECT_OK(sessions.Apply(member.id(), session));
  }

  void Leave() {
    const ProgressEngine::Lock lock(*engine);
    sessions.DeleteAll({absl::CancelledError("left"), absl::UnavailableError("the peer left")});
  }

  Future<void> Send(const TensorView& tensor, const std::string& to) {
    auto send = std::make_shared<SendOperation>(engine, Key{"x"}, "");
    const ProgressEngine::Lock lock(*engine);
    Locator locator(Must(sessions.Find(member.id()))->devices);
    EXPECT_OK(send->SetTensors(tensor, locator));
    EXPECT_OK(Must(sessions.Find(member.id()))->rendezvous->Send(*send, to, kLongWait));
    return Future<void>(send);
  }

  Future<Message> Recv(const RecvOptions& options) {
    auto receive = std::make_shared<ReceiveOperation>(engine, Key{"x"}, SIZE_MAX);
    const ProgressEngine::Lock lock(*engine);
    EXPECT_OK(Must(sessions.Find(member.id()))->rendezvous->Receive(*receive, options, kLongWait));
    return Future<Message>(receive, &receive->message());
  }

  std::vector<v1::LinkReport> Links() {
    const ProgressEngine::Lock lock(*engine);
    return links_.Report();
  }

  const std::shared_ptr<ProgressEngine> engine;
  v1::Member member;

 private:
  LinkManager links_;
  RendezvousManager rendezvous_{*engine, links_};
  WorkerServer server_{{"127.0.0.1", 0}, Trust()};

 public:
  SessionManager sessions;
};

}  // namespace tensorferry
