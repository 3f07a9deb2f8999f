#include "dataplane/backends/ucx/rdma/rdma_connection.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

// It keeps the connection alive until its rail has closed.
class RdmaConnection::RailListener : public Listener {
 public:
  RailListener(std::shared_ptr<RdmaConnection> whole, size_t rail)
      : whole_(std::move(whole)), rail_(rail) {}

  void OnPacket(Bytes packet) override REQUIRES_ENGINE {
    if (whole_->first_ == nullptr) return whole_->probe_.OnPacket(rail_, packet);
    if (is_first()) whole_->listener_->OnPacket(packet);
  }
  void OnChunk(const ChunkHeader& header, Bytes data) override REQUIRES_ENGINE {
    if (is_first()) whole_->listener_->OnChunk(header, data);
  }
  void OnSendDone() override REQUIRES_ENGINE {
    if (whole_->first_ == nullptr) return whole_->probe_.OnSendDone();
    if (whole_->listener_ != nullptr && !whole_->busy()) whole_->listener_->OnSendDone();
  }
  void OnConnectionFailed(const absl::Status& status) override REQUIRES_ENGINE {
    if (whole_->first_ == nullptr) return whole_->probe_.OnRailFailed(rail_, status);
    if (rail().connection != nullptr)
      whole_->listener_->OnConnectionFailed(WithContext(whole_->NameOf(rail()), status));
  }

 private:
  const RailEnd& rail() const { return whole_->rails_[rail_]; }
  bool is_first() const { return whole_->first_ != nullptr && rail().connection == whole_->first_; }

  const std::shared_ptr<RdmaConnection> whole_;
  const size_t rail_;
};

RdmaConnection::RdmaConnection(ProgressEngine& engine, Setup setup)
    : engine_(engine),
      ports_(std::move(setup.ports)),
      peer_(std::move(setup.peer)),
      lacks_port_(setup.lacks_port),
      rails_(std::move(setup.rails)),
      probe_(engine, ports_, rails_, setup.grace, std::bind_front(&RdmaConnection::OnProbed, this)),
      reader_(ports_, std::move(setup.registrar)) {}

std::shared_ptr<RdmaConnection> RdmaConnection::Open(ProgressEngine& engine, Setup setup) {
  auto whole = std::make_shared<RdmaConnection>(engine, std::move(setup));
  for (size_t rail = 0; rail < whole->rails_.size(); ++rail) {
    if (const auto& connection = whole->rails_[rail].connection)
      connection->set_listener(std::make_shared<RailListener>(whole, rail));
  }
  return whole;
}

absl::Status RdmaConnection::Connect(std::string_view peer_address) {
  v1::RdmaAddress theirs;
  if (!theirs.ParseFromString(std::string(peer_address)) ||
      theirs.rails_size() != std::ssize(rails_)) {
    return absl::DataLossError("the peer's address is damaged");
  }
  probe_.Start(std::move(theirs));
  return absl::OkStatus();
}

std::string RdmaConnection::NameOf(const RailEnd& rail) const {
  return absl::StrCat("the rail from ", ports_.ours.ports[ports_.OurPort(rail.ports)].name, " to ",
                      ports_.theirs.ports[ports_.TheirPort(rail.ports)].name);
}

void RdmaConnection::OnProbed(const absl::StatusOr<std::vector<uint16_t>>& chosen) {
  if (!chosen.ok()) return listener_->OnConnectionFailed(chosen.status());
  std::vector<RailEnd> used;
  std::set<std::string, decltype(&PortNameIsBefore)> names(PortNameIsBefore);
  for (const uint16_t rail : *chosen) {
    used.push_back(rails_[rail]);
    names.insert(ports_.ours.ports[ports_.OurPort(rails_[rail].ports)].name);
  }
  interface_ = absl::StrJoin(names, ",");
  first_ = used[0].connection;
  NoteUnused(used);
  reader_.SetRails(std::move(used));
  for (size_t rail = 0; rail < rails_.size(); ++rail) {
    if (std::ranges::count(*chosen, rail) == 0) CloseRail(rails_[rail]);
  }
  listener_->OnSendDone();
}

void RdmaConnection::NoteUnused(const std::vector<RailEnd>& used) {
  const auto has_rail = [&](auto end, const RailEnd& rail) {
    return std::ranges::any_of(
        used, [&](const RailEnd& other) { return other.ports.*end == rail.ports.*end; });
  };
  const std::vector<Rail> best = ports_.Plan(/*spares=*/false).value_or(std::vector<Rail>());
  for (const RailEnd& rail : rails_) {
    if (std::ranges::count(best, rail.ports) == 0) continue;
    // Only the end that dialled knows that a rail it did not choose would have worked.
    if (ports_.dialled() ? rail.failure.ok() : probe_.HasRead(&rail - rails_.data())) continue;
    if (has_rail(&Rail::dialler, rail) && has_rail(&Rail::answerer, rail)) continue;
    AppendRemark(unused_, absl::StrCat(NameOf(rail), " is unused: ",
                                       rail.failure.ok() ? "no probe came through"
                                                         : rail.failure.message()));
  }
  if (!unused_.empty()) Log(LogLevel::kWarning, "on the link to ", peer_, ", ", unused_);
}

bool RdmaConnection::HeardWithin(Nanos span) const {
  return std::ranges::any_of(rails_, [since = Now() - span](const RailEnd& rail) {
    return rail.connection != nullptr && rail.connection->read_at() > since;
  });
}

// A read needs nothing of the peer's process, so one that stalls is the rail's fault.
absl::Status RdmaConnection::CheckProgress(int calls) {
  for (const RailEnd& rail : rails_) {
    if (rail.connection != nullptr && rail.connection->CountStalls() >= calls)
      return Error(absl::StatusCode::kUnavailable, NameOf(rail), " has stopped reading");
  }
  return absl::OkStatus();
}

void RdmaConnection::Amend(Path& path) const {
  path.interface = interface_;
  AppendRemark(path.fallback_reason, unused_);
}

// The probe may end inside one of UCX's callbacks, where no endpoint may be closed.
void RdmaConnection::CloseRail(RailEnd& rail) {
  if (rail.connection == nullptr) return;
  engine_.Defer([connection = std::move(rail.connection), closed = closed_]()
                    REQUIRES_ENGINE { connection->Close([closed] {}); });
}

void RdmaConnection::Close(std::function<void()> released) {
  probe_.Stop();
  reader_.Close();
  for (RailEnd& rail : rails_) CloseRail(rail);
  *std::exchange(closed_, nullptr) = Guard<RailsClosedTag>(
      [self = shared_from_this(), released = std::move(released)]() REQUIRES_ENGINE {
        released();
        self->engine_.Retire(std::move(self->listener_));
      });
}

}  // namespace tensorferry
