#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dataplane/link/link.h"
#include "dataplane/link/negotiator.h"
#include "dataplane/transport/transports.h"
#include "proto/link.pb.h"

namespace tensorferry {

// Keeps one link to each peer, whichever end asked for it first. The worker owns it, and it must
// outlive its control streams, whose signals arrive on the control plane's threads.
class LinkManager : private LinkObserver {
 public:
  // Must not block.
  using Dialer = std::function<std::shared_ptr<ControlStream>(const std::string& address)>;

  // The secret that the master gives a worker for dialling this one.
  using SecretOf = std::function<std::string(uint64_t dialler)>;

  LinkManager(ProgressEngine& engine, Transports transports, const LinkSettings& settings);

  // Under the engine lock.

  // Comes before any link.
  void Start(PeerAddress self, SecretOf secret_of, Dialer dial, LinkObserver& observer)
      REQUIRES_ENGINE;
  const LinkSettings& settings() const REQUIRES_ENGINE { return settings_; }
  void set_peer_timeout(Nanos timeout) REQUIRES_ENGINE { settings_.peer_timeout = timeout; }
  // The link to `peer`, which may still be connecting.
  std::shared_ptr<Link> Connect(const PeerAddress& peer) REQUIRES_ENGINE;
  std::vector<v1::LinkReport> Report() const REQUIRES_ENGINE;
  uint64_t CountHeldBytes() const REQUIRES_ENGINE;
  // As CudaIpcExporter::Unmap, on every link.
  void Unmap(const std::vector<MutableBytes>& extents, const UnmapHold& hold) REQUIRES_ENGINE;

  // Without the lock.

  const Transports& transports() const { return transports_; }
  // Takes a control stream that a peer dialled.
  void Accept(std::shared_ptr<ControlStream> stream);
  // Lets peers read what is on its way to them, for a short while, and closes every link.
  void Shutdown();

 private:
  // One gRPC call, and how far it has come.
  struct Call {
    std::shared_ptr<ControlStream> stream;
    bool dialled = false;
    uint64_t peer = 0;         // Unknown until an answered call's hello.
    v1::LinkHello hello = {};  // Ours, until the negotiator has it.
    std::shared_ptr<Negotiator> negotiator = nullptr;
  };

  struct Entry {
    std::shared_ptr<Link> link;
    std::shared_ptr<Call> call;
    std::optional<PeerAddress> wanted;  // Set if this worker asked for the link.
    std::optional<ProgressEngine::Timer> redial;
  };

  // The first signal of a call, which the call remembers.
  v1::LinkSignal Greet(Call& call) REQUIRES_ENGINE;
  void Listen(const std::shared_ptr<Call>& call);
  void Dial(Entry& entry) REQUIRES_ENGINE;
  void OnSignal(const std::shared_ptr<Call>& call, const v1::LinkSignal& signal) REQUIRES_ENGINE;
  absl::Status Answer(const std::shared_ptr<Call>& call, const v1::LinkHello& hello)
      REQUIRES_ENGINE;
  void OnCallEnded(const std::shared_ptr<Call>& call, const absl::Status& status) REQUIRES_ENGINE;
  static void EndCall(Entry& entry, const absl::Status& reason) REQUIRES_ENGINE;
  Entry* EntryOf(const std::shared_ptr<Call>& call) REQUIRES_ENGINE;
  Entry& FindOrAdd(const PeerAddress& peer) REQUIRES_ENGINE;
  void FailLinks(bool only_unconnected);
  bool Await(Nanos timeout, const std::function<bool()>& condition);

  void OnLinkUp(Link& link) override REQUIRES_ENGINE;
  void OnLinkFailed(Link& link, const absl::Status& status) override REQUIRES_ENGINE;
  void OnChannelOpened(std::shared_ptr<ReceiveChannel> channel) override REQUIRES_ENGINE;
  bool IsWaitingFor(const Link& link) const override REQUIRES_ENGINE;

  ProgressEngine& engine_;
  const Transports transports_;
  LinkSettings settings_ GUARDED_BY_ENGINE;
  PeerAddress self_;
  v1::LinkHello hello_;
  SecretOf secret_of_;
  Dialer dial_;
  LinkObserver* observer_ = nullptr;
  ProbeQueue probes_{engine_};
  bool accepting_ GUARDED_BY_ENGINE = false;
  std::map<uint64_t, Entry> entries_ GUARDED_BY_ENGINE;  // By the peer's incarnation.
};

}  // namespace tensorferry
