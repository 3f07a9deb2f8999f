#include "worker/worker_report.h"

#include <algorithm>
#include <numeric>

#include "base/system.h"
#include "control/monitoring/wait_list.h"
#include "worker/inventory.h"

namespace tensorferry {
namespace {

// Prometheus sees no increase in a new series, so these codes are reported while still at zero.
constexpr std::array kUsualFailures = {absl::StatusCode::kDeadlineExceeded,
                                       absl::StatusCode::kAborted, absl::StatusCode::kUnavailable};

void AddWaits(const std::string& worker, const WorkerSession& session, WaitList& waits)
    REQUIRES_ENGINE {
  session.rendezvous->ForEachUnfinished([&](Operation& operation) REQUIRES_ENGINE {
    waits.Add(operation.begun_at(), [&]() REQUIRES_ENGINE {
      return WaitList::Description{worker, session.name, operation.DescribeWithPeer(),
                                   operation.ExplainWait()};
    });
  });
  for (const std::weak_ptr<const MemberWait>& each : session.member_waits) {
    const std::shared_ptr<const MemberWait> wait = each.lock();
    if (wait == nullptr) continue;
    waits.Add(wait->since, [&]() REQUIRES_ENGINE {
      return WaitList::Description{worker, session.name, "join",
                                   session.membership.DescribeShortfall(wait->wanted)};
    });
  }
}

// Calls visit(label, totals). The meters count transfers that had no link under kAuto: "none".
template <typename Visit>
void ForEachTransport(const Meters& meters, Visit visit) {
  for (size_t i = 0; i < Meters::kTransports; ++i) {
    const auto transport = static_cast<Transport>(i);
    visit(transport == Transport::kAuto ? "none" : NameOf(transport), meters.transports[i]);
  }
}

// Calls visit(labels, totals) for each transport and operation that has had a transfer.
template <typename Visit>
void ForEachKindOfTransfer(const Meters& meters, Visit visit) {
  const auto any = [](const auto& counts) { return std::reduce(counts.begin(), counts.end()) > 0; };
  ForEachTransport(meters, [&](std::string_view transport, const Meters::OfTransport& totals) {
    for (size_t i = 0; i < Meters::kActivities; ++i) {
      const Meters::Transfers& transfers = totals.transfers[i];
      if (!any(transfers.buckets) && !any(transfers.failures)) continue;
      visit({{"transport", transport}, {"operation", NameOf(static_cast<Activity>(i))}}, transfers);
    }
  });
}

void AddTransfers(const Meters& meters, MetricsPage& page) {
  using Labels = MetricsPage::Labels;
  page.Counter("transferred_bytes_total", "The bytes of the transfers that succeeded.");
  ForEachTransport(meters, [&](std::string_view transport, const Meters::OfTransport& totals) {
    if (transport == "none") return;
    uint64_t sent = 0;
    uint64_t received = 0;
    for (size_t i = 0; i < Meters::kActivities; ++i) {
      (IsOutgoing(static_cast<Activity>(i)) ? sent : received) += totals.transfers[i].bytes;
    }
    page.Add(sent, {{"transport", transport}, {"direction", "sent"}});
    page.Add(received, {{"transport", transport}, {"direction", "received"}});
  });

  page.Histogram("transfer_seconds", "From call to success, with the wait for the other end.");
  ForEachKindOfTransfer(meters, [&](const Labels& labels, const Meters::Transfers& transfers) {
    page.Add(transfers.buckets, (1 << Meters::kFirstBoundLog2) / 1e9,
             static_cast<double>(transfers.nanoseconds) / 1e9, labels);
  });

  page.Counter("transfer_failures_total", "Transfers that began and failed, by status code.");
  ForEachKindOfTransfer(meters, [&](const Labels& labels, const Meters::Transfers& transfers) {
    for (size_t i = 0; i < Meters::kCodes; ++i) {
      const auto code = static_cast<absl::StatusCode>(i);
      if (transfers.failures[i] == 0 && std::ranges::count(kUsualFailures, code) == 0) continue;
      const std::string name = absl::StatusCodeToString(code);
      page.Add(transfers.failures[i], {labels[0], labels[1], {"code", name}});
    }
  });
}

void AddLinks(const LinkManager& links, const Meters& meters, MetricsPage& page) REQUIRES_ENGINE {
  const std::vector<v1::LinkReport> up = links.Report();
  page.Gauge("links", "Links that are up.");
  for (Transport transport :
       {Transport::kShm, Transport::kRdma, Transport::kTcp, Transport::kLocal}) {
    page.Add(
        std::ranges::count(up, static_cast<v1::Transport>(transport), &v1::LinkReport::transport),
        {{"transport", NameOf(transport)}});
  }
  page.Counter("link_failures_total", "Links that broke or never came up.");
  ForEachTransport(meters, [&](std::string_view transport, const Meters::OfTransport& totals) {
    page.Add(totals.link_failures, {{"transport", transport}});
  });
  page.Counter("fallbacks_total", "Links that had to take a slower path, copy, or stage.");
  ForEachTransport(meters, [&](std::string_view transport, const Meters::OfTransport& totals) {
    if (transport == "none") return;
    page.Add(totals.path_fallbacks, {{"transport", transport}, {"kind", "path"}});
    page.Add(totals.copy_fallbacks, {{"transport", transport}, {"kind", "copy"}});
    page.Add(totals.staging_fallbacks, {{"transport", transport}, {"kind", "staging"}});
  });
  page.Counter("rdma_copied_bytes_total", "Tensors' bytes that the CPU copied on RDMA links.");
  page.Add(meters.transports[static_cast<size_t>(Transport::kRdma)].copied_bytes);
}

void AddUsage(const SessionManager& sessions, const LinkManager& links, MetricsPage& page)
    REQUIRES_ENGINE {
  uint64_t leases = 0;
  uint64_t waiting = 0;
  uint64_t outgoing = 0;
  const std::vector<const WorkerSession*> joined = sessions.List();
  for (const WorkerSession* session : joined) {
    leases += session->pools->CountUnfinished();
    session->rendezvous->ForEachUnfinished([&](Operation& operation) REQUIRES_ENGINE {
      ++waiting;
      const Operation::Summary summary = operation.Summarise();
      if (IsOutgoing(summary.activity)) outgoing += summary.bytes;
    });
  }
  page.Gauge("sessions", "The sessions that this worker is a member of.").Add(joined.size());
  page.Gauge("leases", "Leases on the blocks of this worker's pools.").Add(leases);
  page.Gauge("waiting_operations", "Transfers and calls that have not ended.").Add(waiting);
  page.Gauge("queued_bytes",
             "In sends and writes that have not ended, and in unreceived messages.");
  page.Add(outgoing, {{"direction", "sent"}});
  page.Add(links.CountHeldBytes(), {{"direction", "received"}});
  page.Gauge("registered_bytes", "Memory that this process holds registered for RDMA.")
      .Add(MemoryRegion::locked_bytes);
}

}  // namespace

v1::DescribeWorkerResponse DescribeWorker(const std::string& name, const SessionManager& sessions,
                                          const LinkManager& links) {
  v1::DescribeWorkerResponse response;
  WaitList waits;
  const std::vector<const WorkerSession*> joined = sessions.List();
  for (const WorkerSession* session : joined) {
    response.add_sessions(session->name);
    AddWaits(name, *session, waits);
  }
  for (v1::LinkReport& link : links.Report()) *response.add_links() = std::move(link);
  *response.mutable_waits() = waits.ToProto(Now());
  ReportInventory(joined, response);
  return response;
}

MetricsPage WorkerMetrics(const std::string& name, const SessionManager& sessions,
                          const LinkManager& links, const Meters& meters,
                          uint64_t missed_heartbeats) {
  MetricsPage page("tensorferry_");
  page.Gauge("worker_info", "Always 1.").Add(1, {{"worker", name}, {"version", Version()}});
  AddTransfers(meters, page);
  AddLinks(links, meters, page);
  AddUsage(sessions, links, page);
  page.Counter("missed_heartbeats_total", "Heartbeats that the master did not answer in time.")
      .Add(missed_heartbeats);
  return page;
}

}  // namespace tensorferry
