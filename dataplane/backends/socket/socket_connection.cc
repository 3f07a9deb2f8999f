#include "dataplane/backends/socket/socket_connection.h"

#include <algorithm>

#include "absl/strings/str_join.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;
using Purpose = SocketHello::Purpose;

constexpr size_t kLinkKeySize = 32;
// While a link with several routes has work, it checks them this often.
constexpr Nanos kRouteCheckInterval = 50ms;
// With a few round trips added, longer than TCP takes to repeat a lost packet.
constexpr Nanos kMaxRouteSilence = 400ms;
constexpr Nanos kFirstConnectTimeout = 1s;
constexpr Nanos kRedialDownRouteAfter = 1s;
// With an alternative, enough for each of a name's first few addresses.
constexpr size_t kMaxRefusals = 8;
constexpr size_t kMoreThanPings = 4 << 10;
constexpr size_t kRecordReadAhead = 64 << 10;
constexpr size_t kStreamReadAhead = 128 << 10;

// Of Route::dialling_streams.
size_t StreamBit(const SocketHello& hello) {
  return 2 * size_t{hello.slot} + (hello.purpose == Purpose::kDiallerSends ? 1 : 0);
}

}  // namespace

SocketConnection::SocketConnection(SocketHost& host, LinkRole role)
    : host_(host),
      dials_(role == LinkRole::kDialled),
      use_(host.loops->Open()),
      records_(*host.loops, *this),
      carrier_(std::make_shared<SocketCarrier>(*host.loops,
                                               static_cast<SocketCarrier::Delegate&>(*this))),
      check_timer_(host.loops->engine(), std::bind_front(&SocketConnection::CheckRoutes, this)) {}

std::shared_ptr<SocketConnection> SocketConnection::Open(SocketHost& host, LinkRole role) {
  auto connection = std::make_shared<SocketConnection>(host, role);
  if (connection->dials_) return connection;
  connection->link_ = RandomId();
  connection->key_ = RandomBytes(kLinkKeySize);
  host.connector->Expect(connection->link_, connection->key_,
                         host.loops->UnderLock(*connection, &SocketConnection::OnAccepted));
  return connection;
}

std::string SocketConnection::address() const {
  if (dials_) return "";
  v1::SocketAddress address = host_.address;
  address.set_link(link_);
  address.set_key(key_);
  return address.SerializeAsString();
}

absl::Status SocketConnection::Connect(std::string_view peer_address) {
  if (!dials_) return absl::OkStatus();
  v1::SocketAddress peer;
  if (!peer.ParseFromString(std::string(peer_address)) || peer.key().size() != kLinkKeySize ||
      peer.interfaces().empty() || static_cast<size_t>(peer.interfaces_size()) > kMaxRoutes) {
    return absl::DataLossError("the peer's address is damaged");
  }
  link_ = peer.link();
  key_ = peer.key();
  encrypts_streams_ = peer.encrypts() || host_.address.encrypts();
  const auto parse = [](const v1::SocketAddress::Interface& interface) {
    return HostPort{Printable(interface.host()), static_cast<uint16_t>(interface.port())};
  };
  std::vector<HostPort> targets;
  std::ranges::transform(peer.interfaces(), std::back_inserter(targets), parse);
  for (RoutePlan& plan : PlanRoutes(host_.interfaces, host_.interfaces_named, targets)) {
    if (peer.has_alternative()) plan.targets.push_back(parse(peer.alternative()));
    routes_.push_back({.plan = std::move(plan)});
  }
  records_.set_resends(routes_.size() > 1);
  for (size_t route = 0; route < routes_.size(); ++route) Dial(route, Purpose::kRecords);
  return absl::OkStatus();
}

// Opening sockets.

void SocketConnection::Dial(size_t index, Purpose purpose, size_t slot) {
  Route& route = routes_[index];
  if (purpose == Purpose::kRecords) {
    ++route.epoch;
    route.dialling = true;
    route.dialling_streams.reset();
  }
  const SocketHello hello{link_,
                          route.epoch,
                          purpose,
                          static_cast<uint8_t>(index),
                          static_cast<uint8_t>(routes_.size()),
                          static_cast<uint8_t>(slot),
                          encrypts_streams_};
  if (purpose != Purpose::kRecords) {
    if (route.dialling_streams.test(StreamBit(hello))) return;
    route.dialling_streams.set(StreamBit(hello));
  }
  const size_t round = route.failures / route.plan.targets.size();
  // The timeout is short at first, so that another target gets its turn in time.
  const Nanos timeout =
      route.up || round >= 2 ? 4 * kFirstConnectTimeout : (1 << round) * kFirstConnectTimeout;
  host_.connector->Begin({route.up ? route.reached : route.next_target(), round,
                          route.plan.from_host, hello, key_, timeout, weak_from_this(),
                          host_.loops->UnderLock(*this, &SocketConnection::OnDialled, hello)});
}

void SocketConnection::OnDialled(const SocketHello& hello,
                                 absl::StatusOr<Connector::Socket> socket) {
  Route& route = routes_[hello.route];
  if (closed_ || hello.epoch != route.epoch) return;
  if (hello.purpose != Purpose::kRecords) {
    route.dialling_streams.reset(StreamBit(hello));
    if (socket.ok() && route.up) Adopt(hello, *std::move(socket));
    return;
  }
  route.dialling = false;
  if (socket.ok()) {
    route.reached = route.next_target();
    if (!IsNumeric(route.reached.host)) route.reached = RemoteAddress((*socket)->fd());
    return Adopt(hello, *std::move(socket));
  }
  route.trouble = std::string(socket.status().message());
  ++route.failures;
  route.refusals = absl::IsFailedPrecondition(socket.status()) ? route.refusals + 1 : 0;
  const auto is_refused = [](const Route& each) {
    return each.refusals >= (each.plan.targets.size() == 1 ? 1 : kMaxRefusals);
  };
  if (!has_been_up_ && std::ranges::all_of(routes_, is_refused)) return Fail(socket.status());
  const bool is_needed = std::ranges::none_of(routes_, &Route::up);
  route.dial_at = Now() + (is_needed ? 0s : kRedialDownRouteAfter);
  if (is_needed && !check_timer_.is_set()) check_timer_.Set(Now() + kRouteCheckInterval);
}

void SocketConnection::OnAccepted(const SocketHello& hello, Connector::Socket socket) {
  if (closed_ || (host_.address.encrypts() && hello.encrypts_streams == 0)) return;
  if (routes_.empty()) {
    routes_.resize(hello.routes);
    records_.set_resends(routes_.size() > 1);
    encrypts_streams_ = hello.encrypts_streams != 0;
  }
  if (hello.route >= routes_.size()) return;
  Route& route = routes_[hello.route];
  if (hello.purpose != Purpose::kRecords) {
    if (route.up && hello.epoch == route.epoch) Adopt(hello, std::move(socket));
  } else if (hello.epoch > route.epoch && !(has_been_up_ && routes_.size() == 1)) {
    if (route.up) TakeDown(hello.route, "the peer has dialled it anew");
    route.epoch = hello.epoch;
    Adopt(hello, std::move(socket));
  }
}

void SocketConnection::Adopt(const SocketHello& hello, Connector::Socket socket) {
  const bool is_stream = hello.purpose != Purpose::kRecords;
  socket->StopPacingWithinHost();
  if (encrypts_streams_ || (!is_stream && host_.encrypts_records)) {
    socket->StayEncrypted(is_stream ? kStreamReadAhead : kRecordReadAhead);
  } else {
    socket->GoOnInClear();
  }
  if (is_stream) {
    return (hello.purpose == Purpose::kDiallerSends) == dials_
               ? carrier_->AddSending(hello.route, hello.slot, std::move(socket))
               : carrier_->AddReceiving(hello.route, hello.slot, std::move(socket));
  }
  Route& route = routes_[hello.route];
  const std::string local = LocalAddress(socket->fd()).host;
  const auto interface = std::ranges::find_if(
      host_.all_interfaces,
      [&](const NetworkInterface& each) { return PlainHost(each.address) == local; });
  route.interface = interface != host_.all_interfaces.end() ? interface->name : local;
  const Nanos round_trip = socket->traffic().round_trip;
  const bool lends_pages = !encrypts_streams_ && Splicer::HelpsOn(route.interface, socket->fd());
  if (absl::Status status = records_.Attach(hello.route, std::move(socket)); !status.ok())
    return Fail(status);
  has_been_up_ = route.up = true;
  route.trouble.clear();
  route.silent_checks = 0;
  route.failures = route.refusals = 0;
  carrier_->AddRoute(hello.route, round_trip, lends_pages);
}

void SocketConnection::OpenStream(size_t route, size_t slot) {
  if (dials_) return Dial(route, Purpose::kDiallerSends, slot);
  records_.Send(RecordType::kOpenStream,
                BytesOfValue(RouteNotice{routes_[route].epoch, static_cast<uint32_t>(route),
                                         static_cast<uint32_t>(slot)}));
}

// Records.

void SocketConnection::SendPacket(Bytes packet) { records_.Send(RecordType::kPacket, {}, packet); }

void SocketConnection::SendChunk(const ChunkHeader& header, Bytes data) {
  records_.Send(RecordType::kChunk, BytesOfValue(header), data);
}

bool SocketConnection::OnRecord(RecordType type, Bytes body) {
  if (failed_) return true;
  if (type == RecordType::kPacket) return listener_->OnPacket(body), true;
  FrameReader fields(body);
  if (type == RecordType::kChunk) {
    const auto header = fields.Get<ChunkHeader>();
    if (fields.ok()) listener_->OnChunk(header, fields.rest());
    return fields.ok();
  }
  const auto notice = fields.Get<RouteNotice>();
  const bool known = type == RecordType::kRouteDown ? routes_.size() > 1
                                                    : type == RecordType::kOpenStream && dials_;
  if (!known || !fields.ok() || notice.route >= routes_.size() || notice.slot >= kStreamSlots)
    return false;
  if (!routes_[notice.route].up || routes_[notice.route].epoch != notice.epoch) return true;
  type == RecordType::kOpenStream ? Dial(notice.route, Purpose::kAnswererSends, notice.slot)
                                  : TakeDown(notice.route, "the peer heard nothing over it");
  return true;
}

// Failing routes.

void SocketConnection::OnSocketFailed(size_t route, const absl::Status& status) {
  // With several routes, one may be dialled again. The link's control stream or its pings tell
  // whether the peer is gone.
  if (routes_.size() > 1 && !absl::IsDataLoss(status))
    return TakeDown(route, Std(status.message()));
  Fail(absl::IsDataLoss(status) ? status : WithContext("it died or gave up the link", status));
  records_.Detach(route);
}

void SocketConnection::TakeDown(size_t index, std::string_view cause) {
  Route& route = routes_[index];
  route.up = false;
  route.trouble = cause;
  route.dial_at = Now();
  carrier_->RemoveRoute(index);
  records_.Detach(index);
  OnActive();
}

void SocketConnection::OnActive() {
  if (routes_.size() > 1 && !check_timer_.is_set()) check_timer_.Set(Now() + kRouteCheckInterval);
}

void SocketConnection::CheckRoutes() {
  if (failed_) return;
  for (size_t index = 0; dials_ && index < routes_.size(); ++index) {
    const Route& route = routes_[index];
    if (!route.up && !route.dialling && route.dial_at <= Now()) Dial(index, Purpose::kRecords);
  }
  if (routes_.size() == 1) return;
  const bool active = records_.active() || carrier_->active();
  if (active) {
    TakeDownSilentRoutes();
    records_.Acknowledge();
  } else {
    for (Route& route : routes_) route.silent_checks = 0;
  }
  if (active || (dials_ && std::ranges::none_of(routes_, &Route::up))) OnActive();
}

// The peer's kernel acknowledges each check's record, even while the peer is frozen. Silence is
// counted in checks, so that a process that was itself stopped blames no route.
void SocketConnection::TakeDownSilentRoutes() {
  bool any_works = false;
  for (size_t index = 0; index < routes_.size(); ++index) {
    Route& route = routes_[index];
    if (!route.up) continue;
    const bool heard = std::ranges::min(TrafficOf(index), {}, &TlsSocket::Traffic::since_anything)
                           .since_anything <= 2 * kRouteCheckInterval;
    route.silent_checks = heard ? 0 : route.silent_checks + 1;
    any_works |= heard;
  }
  for (size_t index = 0; any_works && index < routes_.size(); ++index) {
    const Route& route = routes_[index];
    if (!route.up || (route.silent_checks + 2) * kRouteCheckInterval <
                         kMaxRouteSilence + 4 * records_.socket(index)->traffic().round_trip) {
      continue;
    }
    Log(LogLevel::kWarning, "nothing comes from ", RemoteAddress(records_.socket(index)->fd()).host,
        " over ", route.interface, ", so its link goes on over the other data interfaces");
    TakeDown(index, "nothing came over it");
    records_.Send(RecordType::kRouteDown,
                  BytesOfValue(RouteNotice{route.epoch, static_cast<uint32_t>(index)}));
  }
}

std::vector<TlsSocket::Traffic> SocketConnection::TrafficOf(size_t route) const {
  std::vector<TlsSocket::Traffic> all;
  if (records_.socket(route) == nullptr) return all;
  all.push_back(records_.socket(route)->traffic());
  for (const TlsSocket* socket : carrier_->SocketsOf(route)) all.push_back(socket->traffic());
  return all;
}

// A frozen peer's kernel takes bytes too. So ours count only while a ping is queued behind them,
// and the peer therefore cannot have answered.
bool SocketConnection::HeardWithin(Nanos span) const {
  for (size_t route = 0; route < routes_.size(); ++route) {
    const std::vector<TlsSocket::Traffic> all = TrafficOf(route);
    for (const TlsSocket::Traffic& each : all) {
      const bool delays_pings = each.on_their_way > kMoreThanPings && all[0].on_their_way > 0;
      if ((delays_pings ? each.since_anything : each.since_data) < span) return true;
    }
  }
  return false;
}

void SocketConnection::Amend(Path& path) const {
  path.encrypted = encrypts_streams_;
  std::vector<std::string> names;
  for (const Route& route : routes_) {
    if (route.up && std::ranges::count(names, route.interface) == 0)
      names.push_back(route.interface);
    if (route.up || route.trouble.empty()) continue;
    AppendRemark(path.fallback_reason,
                 absl::StrCat("a route", route.interface.empty() ? "" : " over " + route.interface,
                              " is down: ", route.trouble));
  }
  path.interface = absl::StrJoin(names, ",");
  if (carrier_->unavailable())
    AppendRemark(
        path.fallback_reason,
        "large messages share the small ones' connection, because no other could be opened");
}

void SocketConnection::Fail(const absl::Status& status) {
  if (!std::exchange(failed_, true)) listener_->OnConnectionFailed(status);
}

void SocketConnection::Close(std::function<void()> released) {
  const bool was_busy = busy();
  failed_ = closed_ = true;
  check_timer_.Cancel();
  if (!dials_) host_.connector->Forget(link_);
  carrier_->Close();
  records_.DetachAll();
  use_.Reset();
  if (was_busy && listener_ != nullptr) listener_->OnSendDone();
  host_.loops->engine().Retire(std::move(listener_));
  released();
}

}  // namespace tensorferry
