#include "dataplane/backends/socket/socket_carrier.h"

#include <algorithm>

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kMaxPolledMessage = 1 << 20;
constexpr Nanos kAskAgainAfter = 250ms;
// A stream that ends at once must not be replaced in a tight loop.
constexpr Nanos kMinStreamLife = 5ms;
constexpr Nanos kMaxStarvation = 2s;
constexpr Nanos kCloseIdleAfter = 5s;
// Each slot's stream, and a few that have failed unnoticed.
constexpr size_t kMaxReceivingStreams = 4 * kStreamSlots;

}  // namespace

class SocketCarrier::Sending final : public BulkSend {
 public:
  Sending(std::shared_ptr<SocketCarrier> carrier, std::shared_ptr<SendingPull> pull, uint64_t size)
      : carrier_(std::move(carrier)), pull_(std::move(pull)), size_(size) {
    pull_->report = [this](const absl::StatusOr<uint64_t>& arrived) REQUIRES_ENGINE {
      if (!arrived.ok()) return pull_->listener->OnSourceFailed(arrived.status());
      memory_.erase(*arrived);
      if (--unarrived_ == 0) pull_->listener->OnPiecesArrived();
    };
  }
  ~Sending() override { Stop(); }

  void Add(BulkPiece piece) override REQUIRES_ENGINE {
    ++unarrived_;
    if (piece.memory.use_count() > 0) memory_.emplace(piece.offset, std::move(piece.memory));
    carrier_->queue_->Add({std::make_shared<SendingPiece>(SendingPiece{
                               pull_, piece.offset, piece.source, piece.is_copy, piece.size}),
                           piece.offset, piece.size});
    carrier_->MeetDemand();
  }

  bool lent_pages() const override { return pull_->lent_pages; }
  void NoteReceived() override REQUIRES_ENGINE { received_ = true; }

  bool Stop() override REQUIRES_ENGINE {
    if (std::exchange(pull_->listener, nullptr) != nullptr) {
      pull_->report = nullptr;
      pull_->gate.Close();
      if (lent_pages() && !received_) carrier_->TakeBackPages(*pull_);
      memory_.clear();
    }
    // After a stream has failed, the receiver may have a whole copy that needed no confirmation.
    return pull_->written >= size_ && (received_ || !lent_pages() || pull_->lost_a_stream);
  }

 private:
  const std::shared_ptr<SocketCarrier> carrier_;
  const std::shared_ptr<SendingPull> pull_;
  const uint64_t size_;
  std::map<uint64_t, MemoryOwner> memory_;  // By the pieces' offsets.
  size_t unarrived_ = 0;
  bool received_ = false;
};

class SocketCarrier::Receiving final : public BulkReceive {
 public:
  Receiving(std::shared_ptr<ReceiveTable> table, const PullId& id,
            std::shared_ptr<ReceivingPull> pull)
      : table_(std::move(table)), id_(id), pull_(std::move(pull)) {
    table_->Add(id_, pull_);
  }
  ~Receiving() override {
    table_->Remove(id_);
    pull_->listener = nullptr;
    pull_->gate.Close();
  }

  bool started() const override { return pull_->started; }

 private:
  const std::shared_ptr<ReceiveTable> table_;
  const PullId id_;
  const std::shared_ptr<ReceivingPull> pull_;
};

SocketCarrier::SocketCarrier(SocketLoops& loops, Delegate& delegate)
    : loops_(loops),
      delegate_(&delegate),
      retry_timer_(loops.engine(),
                   [this]() REQUIRES_ENGINE {
                     MeetDemand();
                     if (starved_since_ + kMaxStarvation <= Now()) GiveUpOnWaiting();
                   }),
      idle_timer_(loops.engine(), std::bind_front(&SocketCarrier::CloseIfIdle, this)) {}

std::unique_ptr<BulkSend> SocketCarrier::Send(const PullId& id, uint64_t size, bool to_gpu,
                                              BulkSend::Listener& listener) {
  const bool is_large = size > kMaxPolledMessage;
  if (unavailable_) {
    for (const auto& [route, streams] : routes_) Ask(route, is_large ? 1 : 0);
    return nullptr;
  }
  used_lately_ = true;
  delegate_->OnActive();
  const auto pull = std::make_shared<SendingPull>();
  pull->id = id;
  pull->is_large = is_large;
  pull->keeps_pieces_whole = to_gpu;
  pull->listener = &listener;
  return std::make_unique<Sending>(shared_from_this(), pull, size);
}

std::unique_ptr<BulkReceive> SocketCarrier::Receive(const PullId& id, const Payload& destination,
                                                    BulkReceive::Listener& listener) {
  delegate_->OnActive();
  return std::make_unique<Receiving>(table_, id,
                                     std::make_shared<ReceivingPull>(destination, listener));
}

void SocketCarrier::MeetDemand() {
  if (delegate_ == nullptr) return;
  const SendQueue::Demand demand = queue_->demand();
  bool lacks_any = false;
  bool small_is_served = !demand.small;
  bool large_is_served = !demand.large;
  for (auto& [route, streams] : routes_) {
    for (size_t slot = 0; slot <= demand.streams; ++slot) {
      if (!demand.Includes(slot)) continue;
      if (const std::shared_ptr<SendStream>& stream = streams.sending[slot].stream) {
        small_is_served |= slot == 0 || demand.streams > 1;
        large_is_served |= slot > 0;
        if (queue_->Rouse(stream->taker())) Wake(stream);
      } else {
        lacks_any = true;
        Ask(route, slot);
      }
    }
  }
  const bool starves = !small_is_served || !large_is_served;
  starved_since_ = starves ? std::min(starved_since_, Now()) : kNever;
  if ((lacks_any || starves) && !retry_timer_.is_set())
    retry_timer_.Set(Now() + 2 * kMinStreamLife);
}

void SocketCarrier::Ask(size_t route, size_t slot) {
  Instant& may_ask_at = routes_.at(route).sending[slot].may_ask_at;
  if (Now() < may_ask_at) return;
  may_ask_at = Now() + kAskAgainAfter;
  delegate_->OpenStream(route, slot);
}

// As when either end has no descriptor to spare. The link's own socket still works.
void SocketCarrier::GiveUpOnWaiting() {
  starved_since_ = kNever;
  unavailable_ = true;
  for (const std::shared_ptr<SendingPull>& pull : queue_->DropWaiting()) {
    if (pull->listener != nullptr) pull->listener->OnCarrierUnavailable();
  }
}

void SocketCarrier::CloseIfIdle() {
  if (std::exchange(used_lately_, false) || queue_->active())
    return idle_timer_.Set(Now() + kCloseIdleAfter);
  for (auto& [route, streams] : routes_) {
    for (Slot& slot : streams.sending) EndStream(std::exchange(slot.stream, nullptr));
  }
}

// Only a reset makes the kernel drop pages that it has been lent.
void SocketCarrier::TakeBackPages(const SendingPull& pull) {
  for (auto& [route, streams] : routes_) {
    for (Slot& slot : streams.sending) {
      if (slot.stream != nullptr && queue_->HasLentPages(slot.stream->taker(), pull))
        EndStream(std::exchange(slot.stream, nullptr));
    }
  }
}

void SocketCarrier::AddRoute(size_t route, Nanos round_trip, bool lends_pages) {
  if (!std::exchange(knows_round_trip_, true)) queue_->SetRoundTrip(round_trip);
  routes_[route].lends_pages = lends_pages;
  MeetDemand();
}

void SocketCarrier::RemoveRoute(size_t route) {
  const auto removed = routes_.extract(route);
  if (removed.empty()) return;
  for (const Slot& slot : removed.mapped().sending) EndStream(slot.stream);
  for (const auto& stream : removed.mapped().receiving) EndStream(stream);
}

void SocketCarrier::Close() {
  delegate_ = nullptr;
  retry_timer_.Cancel();
  idle_timer_.Cancel();
  while (!routes_.empty()) RemoveRoute(routes_.begin()->first);
}

SocketLoops::StreamLoop& SocketCarrier::LoopFor(size_t route, size_t slot, bool sends) {
  // A link's two directions, its routes and its slots each begin on another thread.
  return slot == 0 ? loops_.polled()
                   : loops_.InPool(first_thread_ + route + slot + (sends ? 0 : 3));
}

Stream::Setup SocketCarrier::SetupFor(std::unique_ptr<TlsSocket> socket, EventLoop& loop) {
  return {std::move(socket), loop, loops_.under_lock(),
          loops_.UnderLock(*this, &SocketCarrier::OnStreamEnded)};
}

void SocketCarrier::AddSending(size_t route, size_t slot, std::unique_ptr<TlsSocket> socket) {
  unavailable_ = false;
  Slot& place = routes_.at(route).sending[slot];
  if (place.stream != nullptr) return;  // It was asked for twice.
  SocketLoops::StreamLoop& loop = LoopFor(route, slot, /*sends=*/true);
  std::shared_ptr<Splicer> splicer;
  if (routes_.at(route).lends_pages) {
    splicer = loop.splicer.lock();
    if (splicer == nullptr) loop.splicer = splicer = Splicer::Create();
  }
  place = {std::make_shared<SendStream>(SetupFor(std::move(socket), *loop.loop), queue_, route,
                                        slot, std::move(splicer),
                                        loops_.UnderLock(*this, &SocketCarrier::MeetDemand)),
           Now() + kMinStreamLife};
  Wake(place.stream);
  MeetDemand();
  if (!idle_timer_.is_set()) idle_timer_.Set(Now() + kCloseIdleAfter);
}

void SocketCarrier::AddReceiving(size_t route, size_t slot, std::unique_ptr<TlsSocket> socket) {
  auto& streams = routes_.at(route).receiving;
  if (streams.size() == kMaxReceivingStreams) {
    EndStream(streams.front());
    streams.erase(streams.begin());
  }
  EventLoop& loop = *LoopFor(route, slot, /*sends=*/false).loop;
  Wake(streams.emplace_back(std::make_shared<ReceiveStream>(SetupFor(std::move(socket), loop),
                                                            table_, /*sleeps=*/slot > 0)));
}

void SocketCarrier::Wake(const std::shared_ptr<Stream>& stream) {
  loops_.Post(stream->loop(), [stream] { stream->OnReady(0); });
}

void SocketCarrier::EndStream(const std::shared_ptr<Stream>& stream) {
  if (stream == nullptr) return;
  stream->socket().Abort();
  loops_.Post(stream->loop(), [stream] { stream->End(absl::CancelledError("")); });
}

void SocketCarrier::OnStreamEnded(const std::shared_ptr<Stream>& stream,
                                  const absl::Status& status) {
  if (delegate_ == nullptr) return;
  for (auto& [route, streams] : routes_) {
    std::erase(streams.receiving, stream);
    for (Slot& slot : streams.sending) {
      if (slot.stream == stream) slot.stream.reset();
    }
  }
  if (absl::IsDataLoss(status)) return delegate_->OnProtocolBroken(status);
  // A new stream might stall in the same way. Chunks either get through, or show a dead link.
  if (absl::IsDeadlineExceeded(status)) return GiveUpOnWaiting();
  MeetDemand();
}

std::vector<const TlsSocket*> SocketCarrier::SocketsOf(size_t route) const {
  std::vector<const TlsSocket*> sockets;
  const auto found = routes_.find(route);
  if (found == routes_.end()) return sockets;
  for (const Slot& slot : found->second.sending) {
    if (slot.stream != nullptr) sockets.push_back(&slot.stream->socket());
  }
  for (const auto& stream : found->second.receiving) sockets.push_back(&stream->socket());
  return sockets;
}

}  // namespace tensorferry
