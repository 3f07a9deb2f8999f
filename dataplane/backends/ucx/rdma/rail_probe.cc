#include "dataplane/backends/ucx/rdma/rail_probe.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/status.h"
#include "base/text.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {
namespace {

// The greeting, and from the end that answered also the word that it has read.
constexpr std::array<std::byte, 1> kRailSignal{};

struct ProbeRead {
  std::shared_ptr<PortContext> port;
  RailConnection::Key key;
  RailRegion region;
  RailConnection::Get get = {};
  Guard<ProbeRead> on_end;
};

}  // namespace

RailProbe::RailProbe(ProgressEngine& engine, const LinkPorts& ports, std::vector<RailEnd>& rails,
                     Nanos grace, Done done)
    : ports_(ports),
      rails_(rails),
      grace_(grace),
      done_(std::move(done)),
      progress_(rails.size()),
      timer_(engine, [this]() REQUIRES_ENGINE { Advance(); }) {}

v1::RdmaAddress RailProbe::address() const {
  v1::RdmaAddress address;
  for (const RailEnd& rail : rails_) {
    v1::RdmaAddress::Rail& ours = *address.add_rails();
    ours.set_failure(Printable(Std(rail.failure.message())));
    if (!rail.failure.ok()) continue;
    ours.set_address(rail.connection->address());
    ours.set_probe_address(reinterpret_cast<uintptr_t>(rail.port->probe_bytes().data()));
    ours.set_probe_key(rail.port->probe_memory().key);
  }
  return address;
}

void RailProbe::Start(v1::RdmaAddress theirs) {
  theirs_ = std::move(theirs);
  for (int i = 0; i < theirs_.rails_size(); ++i) {
    RailEnd& rail = rails_[i];
    if (const std::string& failure = theirs_.rails(i).failure(); !failure.empty())
      rail.failure.Update(absl::UnavailableError("at the peer, " + Printable(failure)));
    if (rail.failure.ok()) rail.failure = rail.connection->Connect(theirs_.rails(i).address());
  }
  timer_.Set(Instant());
}

void RailProbe::Stop() {
  done_ = nullptr;
  *self_ = nullptr;
  timer_.Cancel();
}

void RailProbe::Finish(const absl::StatusOr<std::vector<uint16_t>>& outcome) {
  const Done done = std::move(done_);
  Stop();
  done(outcome);
}

void RailProbe::OnPacket(size_t rail, Bytes packet) {
  if (done_ == nullptr) return;
  if (++progress_[rail].heard > 1 && !ports_.dialled()) return OnChoice(rail, packet);
  OnSendDone();
}

void RailProbe::OnSendDone() {
  if (done_ != nullptr && !theirs_.rails().empty()) timer_.Set(Instant());
}

void RailProbe::OnRailFailed(size_t rail, const absl::Status& status) {
  rails_[rail].failure.Update(status);
  OnSendDone();
}

void RailProbe::AdvanceRail(size_t rail) {
  const RailEnd& end = rails_[rail];
  Progress& progress = progress_[rail];
  if (!end.failure.ok() || progress.has_read) return;
  if (!std::exchange(progress.greeted, true)) end.connection->SendPacket(kRailSignal);
  // An endpoint that has never heard its peer may be impossible to close, and the read with it.
  if (progress.heard == 0) return;
  if (!std::exchange(progress.reading, true)) {
    const v1::RdmaAddress::Rail& theirs = theirs_.rails(static_cast<int>(rail));
    const auto read = std::make_shared<ProbeRead>();
    read->port = end.port;
    read->key.by_rail = {end.connection->Unpack(theirs.probe_key())};
    read->region.by_port = {&end.port->probe_memory()};
    read->get = {theirs.probe_address(), &read->key, end.port->probe_bytes(), &read->region};
    read->on_end = Guard<ProbeRead>([self = self_]() REQUIRES_ENGINE {
      if (*self != nullptr) (*self)->OnSendDone();
    });
    progress.read = read;
    end.connection->Read({{&read->get, 1}, read->get.to.size(), /*rail=*/0, /*port=*/0, read});
  }
  if (!progress.read.expired() || end.connection->busy() || !end.failure.ok()) return;
  progress.has_read = true;
  if (!ports_.dialled()) end.connection->SendPacket(kRailSignal);
}

bool RailProbe::Works(size_t rail) const {
  return rails_[rail].failure.ok() && progress_[rail].has_read && progress_[rail].heard > 1;
}

void RailProbe::Advance() {
  size_t working = 0;
  size_t failed = 0;
  for (size_t rail = 0; rail < rails_.size(); ++rail) {
    AdvanceRail(rail);
    working += Works(rail) ? 1 : 0;
    failed += rails_[rail].failure.ok() ? 0 : 1;
  }
  if (failed == rails_.size()) return Finish(rails_[0].failure);
  if (working == 0) return;
  choose_at_ = std::min(choose_at_, Now() + grace_);
  if (working + failed == rails_.size() || Now() >= choose_at_) return Choose();
  if (!timer_.is_set()) timer_.Set(choose_at_);
}

// A spare is used only where a better rail has failed.
void RailProbe::Choose() {
  std::vector<Rail> working;
  std::vector<uint16_t> indices;
  for (size_t rail = 0; rail < rails_.size(); ++rail) {
    if (!Works(rail)) {
      rails_[rail].failure.Update(absl::UnavailableError("no probe came through"));
      continue;
    }
    working.push_back(rails_[rail].ports);
    indices.push_back(rail);
  }
  std::set<uint16_t> used;
  for (uint32_t ours = 0; ours < ports_.ours.places; ++ours) {
    for (uint32_t theirs = 0; theirs < ports_.theirs.places; ++theirs) {
      for (size_t index : ports_.Between(ours, theirs, working)) used.insert(indices[index]);
    }
  }
  chosen_.assign(used.begin(), used.end());
  const RailEnd& first = rails_[chosen_[0]];
  first.connection->SendPacket(std::as_bytes(std::span(chosen_)));
  first.failure.ok() ? Finish(chosen_) : Finish(first.failure);
}

void RailProbe::OnChoice(size_t rail, Bytes packet) {
  FrameReader list(packet);
  while (list.rest().size() >= sizeof(uint16_t)) chosen_.push_back(list.Get<uint16_t>());
  if (chosen_.empty() || chosen_[0] != rail || std::ranges::max(chosen_) >= rails_.size())
    return Finish(absl::DataLossError("the peer's choice of rails is damaged"));
  for (const uint16_t each : chosen_) {
    if (!rails_[each].failure.ok()) return Finish(rails_[each].failure);
  }
  Finish(chosen_);
}

}  // namespace tensorferry
