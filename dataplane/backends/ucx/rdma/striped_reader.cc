#include "dataplane/backends/ucx/rdma/striped_reader.h"

#include <algorithm>

#include "base/text.h"
#include "dataplane/transfer/payload_regions.h"
#include "dataplane/wire/frame.h"

namespace tensorferry {
namespace {

// A stripe is what one rail takes at a time. Less is not worth a second rail, and more would hide
// for too long that a rail is moving.
constexpr size_t kMinStripe = 64 << 10;
constexpr size_t kMaxStripe = 1 << 20;
// Enough for a terabyte of host memory.
constexpr size_t kMaxKeys = 16 << 10;

// Never into a part so short that UCX would copy it.
std::vector<OneSidedReader::Get> CutInto(const std::vector<OneSidedReader::Get>& gets,
                                         size_t size) {
  std::vector<OneSidedReader::Get> parts;
  for (OneSidedReader::Get get : gets) {
    for (; get.to.size() >= size + kMinDirectGpuRun; get.address += size) {
      parts.push_back({get.address, get.key, get.to.first(size), get.region});
      get.to = get.to.subspan(size);
    }
    parts.push_back(get);
  }
  return parts;
}

}  // namespace

void StripedReader::SetRails(std::vector<RailEnd> rails) {
  rails_ = std::move(rails);
  std::vector<Rail> working(rails_.size());
  std::ranges::transform(rails_, working.begin(), &RailEnd::ports);
  std::vector<RailRegistrar::Ports> ports(ports_.ours.places);
  routes_.resize(ports.size());
  for (uint32_t ours = 0; ours < ports.size(); ++ours) {
    for (uint32_t theirs = 0; theirs < ports_.theirs.places; ++theirs) {
      for (size_t rail : routes_[ours].emplace_back(ports_.Between(ours, theirs, working)))
        ports[ours][ports_.OurPort(working[rail])] = rails_[rail].port;
    }
  }
  registrar_.SetPorts(std::move(ports));
}

std::shared_ptr<OneSidedReader::RemoteKey> StripedReader::Unpack(std::string_view key) {
  if (const auto found = keys_.find(Absl(key)); found != keys_.end()) return found->second;
  FrameReader fields(std::as_bytes(std::span(key)));
  auto unpacked = std::make_shared<Key>();
  unpacked->place = fields.Get<uint32_t>();
  std::map<uint32_t, std::string_view> by_port;
  while (fields.ok() && !fields.rest().empty()) {
    const auto port = fields.Get<uint32_t>();
    by_port[port] = fields.GetText();
  }
  if (!fields.ok() || unpacked->place >= ports_.theirs.places) return nullptr;
  unpacked->by_rail.resize(rails_.size());
  for (const std::vector<Route>& from_our_place : routes_) {
    for (const size_t rail : from_our_place[unpacked->place]) {
      const std::string_view packed = by_port[ports_.TheirPort(rails_[rail].ports)];
      if (packed.empty()) return nullptr;
      std::shared_ptr<ucp_rkey>& own = unpacked->by_rail[rail];
      if (own == nullptr) own = rails_[rail].connection->Unpack(packed);
    }
  }
  if (keys_.size() == kMaxKeys) keys_.clear();
  keys_.emplace(key, unpacked);
  return unpacked;
}

void StripedReader::Start(std::vector<Get> gets, std::function<void()> done) {
  const Route& route = routes_[static_cast<const RailRegion*>(gets[0].region)->place]
                              [static_cast<const Key*>(gets[0].key)->place];
  size_t total = 0;
  size_t longest = 0;
  for (const Get& get : gets) {
    total += get.to.size();
    longest = std::max(longest, get.to.size());
  }
  const size_t wanted = std::clamp(total / route.size(), kMinStripe, kMaxStripe);
  const auto hold = std::make_shared<std::pair<std::vector<Get>, Guard<StripedReader>>>(
      longest > wanted ? CutInto(gets, wanted) : std::move(gets), std::move(done));

  for (std::span<const Get> rest = hold->first; !rest.empty();) {
    size_t count = 0;
    size_t size = 0;
    while (size < wanted && count < rest.size()) size += rest[count++].to.size();
    const size_t rail = std::ranges::min(
        route, {}, [this](size_t each) { return rails_[each].connection->bytes_in_flight(); });
    rails_[rail].connection->Read(
        {rest.first(count), size, rail, ports_.OurPort(rails_[rail].ports), hold});
    rest = rest.subspan(count);
  }
}

}  // namespace tensorferry
