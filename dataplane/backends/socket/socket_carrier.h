#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "dataplane/backends/socket/receive_stream.h"
#include "dataplane/backends/socket/send_stream.h"
#include "dataplane/backends/socket/socket_loops.h"
#include "dataplane/transport/bulk_carrier.h"

namespace tensorferry {

// One link's streams. It opens those that its queue has work for, wakes them, and closes them when
// the link is idle. A SocketConnection owns it. Used under the engine lock.
class SocketCarrier final : public BulkCarrier, public std::enable_shared_from_this<SocketCarrier> {
 public:
  class Delegate {
   public:
    virtual ~Delegate() = default;
    // Asks for AddSending. It asks again if nothing comes of it.
    virtual void OpenStream(size_t route, size_t slot) REQUIRES_ENGINE = 0;
    virtual void OnActive() REQUIRES_ENGINE = 0;
    virtual void OnProtocolBroken(const absl::Status& status) REQUIRES_ENGINE = 0;
  };

  SocketCarrier(SocketLoops& loops, Delegate& delegate);

  std::unique_ptr<BulkSend> Send(const PullId& id, uint64_t size, bool to_gpu,
                                 BulkSend::Listener& listener) override REQUIRES_ENGINE;
  std::unique_ptr<BulkReceive> Receive(const PullId& id, const Payload& destination,
                                       BulkReceive::Listener& listener) override REQUIRES_ENGINE;

  void AddRoute(size_t route, Nanos round_trip, bool lends_pages) REQUIRES_ENGINE;
  // Other routes' streams take over what its own had not delivered.
  void RemoveRoute(size_t route) REQUIRES_ENGINE;
  // The route must have been added.
  void AddSending(size_t route, size_t slot, std::unique_ptr<TlsSocket> socket) REQUIRES_ENGINE;
  void AddReceiving(size_t route, size_t slot, std::unique_ptr<TlsSocket> socket) REQUIRES_ENGINE;
  // Comes after every BulkSend and BulkReceive has stopped or lost its use.
  void Close() REQUIRES_ENGINE;

  bool active() const { return queue_->active() || !table_->empty(); }
  // Whether it has given up on its streams for now.
  bool unavailable() const { return unavailable_; }
  std::vector<const TlsSocket*> SocketsOf(size_t route) const;

 private:
  class Sending;
  class Receiving;
  struct Slot {
    std::shared_ptr<SendStream> stream;
    Instant may_ask_at;
  };
  struct RouteStreams {
    bool lends_pages = false;
    std::array<Slot, kStreamSlots> sending;
    std::vector<std::shared_ptr<ReceiveStream>> receiving;
  };

  // Wakes or asks for each stream that has something to take.
  void MeetDemand() REQUIRES_ENGINE;
  void Ask(size_t route, size_t slot) REQUIRES_ENGINE;
  void GiveUpOnWaiting() REQUIRES_ENGINE;
  void CloseIfIdle() REQUIRES_ENGINE;
  void TakeBackPages(const SendingPull& pull) REQUIRES_ENGINE;
  SocketLoops::StreamLoop& LoopFor(size_t route, size_t slot, bool sends) REQUIRES_ENGINE;
  Stream::Setup SetupFor(std::unique_ptr<TlsSocket> socket, EventLoop& loop);
  void Wake(const std::shared_ptr<Stream>& stream) REQUIRES_ENGINE;
  void EndStream(const std::shared_ptr<Stream>& stream) REQUIRES_ENGINE;
  void OnStreamEnded(const std::shared_ptr<Stream>& stream, const absl::Status& status)
      REQUIRES_ENGINE;

  SocketLoops& loops_;
  Delegate* delegate_;  // Null once closed.
  const std::shared_ptr<SendQueue> queue_ = std::make_shared<SendQueue>();
  const std::shared_ptr<ReceiveTable> table_ = std::make_shared<ReceiveTable>();
  const size_t first_thread_ = RandomId() % kMaxPoolStreams;
  std::map<size_t, RouteStreams> routes_;
  bool knows_round_trip_ = false;

  Instant starved_since_ = kNever;  // Since when something has waited with no stream to take it.
  bool unavailable_ = false;
  ProgressEngine::Timer retry_timer_;
  bool used_lately_ = false;
  ProgressEngine::Timer idle_timer_;
};

}  // namespace tensorferry
