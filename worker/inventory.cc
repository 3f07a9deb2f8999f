#include "worker/inventory.h"

#include "base/text.h"
#include "control/monitoring/oldest.h"

namespace tensorferry {
namespace {

using Sessions = std::span<const WorkerSession* const>;

// A ticket grants access, and whoever may see the status need not be meant to have that.
constexpr size_t kTicketDigitsShown = 6;

void AddMemberNames(const WorkerSession& session, const std::vector<uint64_t>& member_ids,
                    google::protobuf::RepeatedPtrField<std::string>& names) {
  for (uint64_t id : std::span(member_ids).first(std::min(member_ids.size(), kMaxListed))) {
    std::string name = session.membership.NameOf(id);
    if (!name.empty()) names.Add(std::move(name));
  }
}

void ReportOffers(const WorkerSession& session, v1::DescribeWorkerResponse& response)
    REQUIRES_ENGINE {
  for (const std::shared_ptr<OfferedVersion>& version : session.publications->List()) {
    v1::OfferReport& report = *response.add_offers();
    report.set_edition(version->instance_id);
    report.set_bytes_sent(version->bytes_sent());
    AddMemberNames(session, version->ListReaders(), *report.mutable_reading());
  }
}

void ReportPool(const WorkerSession& session, const ExposedPool& pool,
                v1::DescribeWorkerResponse& response) REQUIRES_ENGINE {
  response.set_pool_count(response.pool_count() + 1);
  if (response.pool_count() > kMaxListed) return;
  v1::PoolReport& report = *response.add_pools();
  report.set_session(session.name);
  report.set_name(Printable(pool.name()));
  report.set_leases(pool.CountLeases());
  for (const PagedTensor& layer : pool.layers()) {
    report.set_blocks(std::max<uint64_t>(report.blocks(), layer.block_count()));
    report.set_bytes(report.bytes() + layer.view.byte_size());
  }
}

void ReportPoolsAndLeases(Sessions sessions, v1::DescribeWorkerResponse& response) REQUIRES_ENGINE {
  struct Lent {
    const WorkerSession* session;
    const ExposedPool* pool;
    LeaseState state;
  };
  Oldest<Lent> leases;
  for (const WorkerSession* session : sessions) {
    session->pools->ForEach([&](const ExposedPool& pool) REQUIRES_ENGINE {
      ReportPool(*session, pool, response);
      pool.ForEachLease([&](const LeaseState& state) {
        leases.Add(state.since, [&] { return Lent{session, &pool, state}; });
      });
    });
  }
  response.set_lease_count(leases.count());
  const Instant now = Now();
  for (const auto& [since, lent] : leases.items()) {
    v1::LeaseReport& report = *response.add_leases();
    report.set_session(lent.session->name);
    report.set_pool(Printable(lent.pool->name()));
    report.set_id(lent.state.ticket.substr(lent.state.ticket.size() - kTicketDigitsShown));
    report.set_blocks(lent.state.blocks);
    AddMemberNames(*lent.session, lent.state.holders, *report.mutable_holders());
    report.set_claimed(lent.state.claimed);
    report.set_age_ns((now - since).count());
  }
}

void ReportUnreceived(Sessions sessions, v1::DescribeWorkerResponse& response) REQUIRES_ENGINE {
  // There may be a great many, so only those that are listed in the end are described.
  Oldest<std::pair<const Peer*, const Envelope*>> messages;
  uint64_t bytes = 0;
  for (const WorkerSession* session : sessions) {
    session->rendezvous->matches().ForEachUnreceived(
        [&](const Peer& source, const Envelope& envelope, Instant arrived_at) {
          bytes += envelope.payload_size;
          messages.Add(arrived_at, [&] { return std::pair(&source, &envelope); });
        });
  }
  response.set_unreceived_count(messages.count());
  response.set_unreceived_bytes(bytes);
  const Instant now = Now();
  for (const auto& [since, message] : messages.items()) {
    const auto& [source, envelope] = message;
    v1::UnreceivedReport& report = *response.add_unreceived();
    report.set_session(source->session);
    report.set_source(source->text);
    report.set_name(Printable(envelope->key.name));
    report.set_step(envelope->key.step);
    report.set_bytes(envelope->payload_size);
    report.set_age_ns((now - since).count());
  }
}

}  // namespace

void ReportInventory(Sessions sessions, v1::DescribeWorkerResponse& response) {
  for (const WorkerSession* session : sessions) ReportOffers(*session, response);
  ReportPoolsAndLeases(sessions, response);
  ReportUnreceived(sessions, response);
}

}  // namespace tensorferry
