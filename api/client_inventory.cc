#include "api/client_inventory.h"

#include <algorithm>
#include <map>

#include "api/client_impl.h"
#include "control/monitoring/oldest.h"

namespace tensorferry {
namespace {

template <typename Names>
std::vector<std::string> SortedWorkers(const Names& names) {
  std::vector<std::string> sorted(names.begin(), names.end());
  std::ranges::sort(sorted, WorkerNameLess);
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  if (sorted.size() > kMaxListed) sorted.resize(kMaxListed);
  return sorted;
}

// `offers` has the reports of all that offer the version.
PublicationInfo PublicationOf(const v1::VersionReport& version, const v1::OfferReport& offers) {
  return {.session = version.session(),
          .name = version.name(),
          .version = version.version(),
          .bytes = version.bytes(),
          .publishers = SortedWorkers(version.publishers()),
          .missing_publishers = version.missing_publishers(),
          .servers = SortedWorkers(version.servers()),
          .readers = SortedWorkers(version.readers()),
          .reader_count = version.reader_count(),
          .reading = SortedWorkers(offers.reading()),
          .bytes_sent = offers.bytes_sent(),
          .age = absl::Nanoseconds(version.age_ns())};
}

void AddHeldBy(const std::string& worker, const v1::DescribeWorkerResponse& answer,
               ClusterInfo& info) {
  for (const v1::PoolReport& pool : answer.pools()) {
    info.pools.push_back(
        {worker, pool.session(), pool.name(), pool.blocks(), pool.bytes(), pool.leases()});
  }
  for (const v1::LeaseReport& lease : answer.leases()) {
    info.leases.push_back({worker, lease.session(), lease.pool(), lease.id(), lease.blocks(),
                           SortedWorkers(lease.holders()), lease.claimed(),
                           absl::Nanoseconds(lease.age_ns())});
  }
  for (const v1::UnreceivedReport& message : answer.unreceived()) {
    info.unreceived.push_back({worker, message.session(), message.source(), message.name(),
                               message.step(), message.bytes(),
                               absl::Nanoseconds(message.age_ns())});
  }
  info.pool_count += answer.pool_count();
  info.lease_count += answer.lease_count();
  info.unreceived_count += answer.unreceived_count();
  info.unreceived_bytes += answer.unreceived_bytes();
}

}  // namespace

void AddInventory(const v1::DescribeClusterResponse& cluster,
                  const std::vector<absl::StatusOr<v1::DescribeWorkerResponse>>& answers,
                  ClusterInfo& info) {
  std::map<uint64_t, v1::OfferReport> offers;  // By edition.
  for (int i = 0; i < cluster.workers_size(); ++i) {
    const auto& answer = answers[i];
    if (!answer.ok()) continue;
    AddHeldBy(cluster.workers(i).name(), *answer, info);
    for (const v1::OfferReport& offer : answer->offers()) {
      v1::OfferReport& all = offers[offer.edition()];
      all.set_bytes_sent(all.bytes_sent() + offer.bytes_sent());
      all.mutable_reading()->MergeFrom(offer.reading());
    }
  }
  std::ranges::stable_sort(info.leases, std::greater(), &LeaseInfo::age);
  std::ranges::stable_sort(info.unreceived, std::greater(), &MessageInfo::age);
  for (const v1::VersionReport& version : cluster.versions()) {
    info.versions.push_back(PublicationOf(version, offers[version.edition()]));
  }
  info.version_count = cluster.version_count();
}

}  // namespace tensorferry
