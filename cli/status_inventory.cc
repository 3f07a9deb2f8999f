#include "cli/status_inventory.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

#include "base/text.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxLinesInSection = 20;
constexpr size_t kMaxWorkersInLine = 4;

Json RowOf(const PublicationInfo& version) {
  return {
      {"session", version.session},           {"name", version.name},
      {"version", version.version},           {"bytes", version.bytes},
      {"publishers", version.publishers},     {"missing_publishers", version.missing_publishers},
      {"servers", version.servers},           {"readers", version.readers},
      {"reader_count", version.reader_count}, {"reading", version.reading},
      {"bytes_sent", version.bytes_sent},     {"seconds", absl::ToDoubleSeconds(version.age)}};
}

Json RowOf(const PoolInfo& pool) {
  return {{"worker", pool.worker}, {"session", pool.session}, {"name", pool.name},
          {"blocks", pool.blocks}, {"bytes", pool.bytes},     {"leases", pool.leases}};
}

Json RowOf(const LeaseInfo& lease) {
  return {{"worker", lease.worker},   {"session", lease.session},
          {"pool", lease.pool},       {"id", lease.id},
          {"blocks", lease.blocks},   {"holders", lease.holders},
          {"claimed", lease.claimed}, {"seconds", absl::ToDoubleSeconds(lease.age)}};
}

Json RowOf(const MessageInfo& message) {
  return {{"worker", message.worker},
          {"session", message.session},
          {"source", message.source},
          {"name", message.name},
          {"step", message.step},
          {"bytes", message.bytes},
          {"seconds", absl::ToDoubleSeconds(message.age)}};
}

template <typename Item>
Json RowsOf(const std::vector<Item>& items) {
  Json rows = Json::array();
  for (const Item& item : items) rows.push_back(RowOf(item));
  return rows;
}

std::string Aged(absl::Duration age) {
  return absl::StrFormat("%.1f s  ", absl::ToDoubleSeconds(age));
}

// Nothing if there are no workers. `count` includes those that are not listed.
std::string WorkersAfter(const char* label, const std::vector<std::string>& workers,
                         uint64_t count = 0) {
  if (workers.empty()) return "";
  const auto shown = std::span(workers).first(std::min(workers.size(), kMaxWorkersInLine));
  const uint64_t more = std::max<uint64_t>(count, workers.size()) - shown.size();
  return absl::StrCat("  ", label, " ", absl::StrJoin(shown, " "),
                      more == 0 ? "" : absl::StrCat(" and ", more, " more"));
}

std::string LineOf(const PublicationInfo& version) {
  return absl::StrCat(Aged(version.age), Quoted(version.name), " version ", version.version, " in ",
                      Quoted(version.session), "  ", FormatByteSize(version.bytes), ", ",
                      FormatByteSize(version.bytes_sent), " sent",
                      WorkersAfter("published by", version.publishers),
                      version.missing_publishers == 0
                          ? ""
                          : absl::StrCat("  publishers missing: ", version.missing_publishers),
                      WorkersAfter("served by", version.servers),
                      WorkersAfter("fetched by", version.readers, version.reader_count),
                      WorkersAfter("being read by", version.reading));
}

std::string LineOf(const PoolInfo& pool) {
  return absl::StrCat(pool.worker, " in ", Quoted(pool.session), "  ", Quoted(pool.name), "  ",
                      FormatByteSize(pool.bytes), "  blocks ", pool.blocks, "  leases ",
                      pool.leases);
}

std::string LineOf(const LeaseInfo& lease) {
  return absl::StrCat(Aged(lease.age), lease.worker, " in ", Quoted(lease.session), "  ",
                      Quoted(lease.pool), "  ticket ...", lease.id, "  blocks ", lease.blocks,
                      lease.holders.empty()
                          ? "  no holder"
                          : WorkersAfter(lease.claimed ? "claimed by" : "used by", lease.holders));
}

std::string LineOf(const MessageInfo& message) {
  return absl::StrCat(Aged(message.age), message.worker, " in ", Quoted(message.session), "  ",
                      Quoted(message.name), " step ", message.step, " from ", message.source, "  ",
                      FormatByteSize(message.bytes));
}

template <typename Item>
std::string SectionOf(const char* title, const std::vector<Item>& items, uint64_t count,
                      const std::string& remark = "") {
  if (count == 0) return "";
  std::string text = absl::StrCat("\n", title, " (", count, remark, ")");
  const auto shown = std::span(items).first(std::min(items.size(), kMaxLinesInSection));
  for (const Item& item : shown) absl::StrAppend(&text, "\n  ", Printable(LineOf(item)));
  if (count > shown.size()) absl::StrAppend(&text, "\n  and ", count - shown.size(), " more");
  return text;
}

}  // namespace

Json InventoryToJson(const ClusterInfo& cluster) {
  return {{"versions", RowsOf(cluster.versions)},
          {"pools", RowsOf(cluster.pools)},
          {"leases", RowsOf(cluster.leases)},
          {"unreceived", RowsOf(cluster.unreceived)},
          {"version_count", cluster.version_count},
          {"pool_count", cluster.pool_count},
          {"lease_count", cluster.lease_count},
          {"unreceived_count", cluster.unreceived_count},
          {"unreceived_bytes", cluster.unreceived_bytes}};
}

std::string InventoryToText(const ClusterInfo& cluster) {
  return absl::StrCat(SectionOf("Versions", cluster.versions, cluster.version_count),
                      SectionOf("Pools", cluster.pools, cluster.pool_count),
                      SectionOf("Leases", cluster.leases, cluster.lease_count),
                      SectionOf("Unreceived", cluster.unreceived, cluster.unreceived_count,
                                ", " + FormatByteSize(cluster.unreceived_bytes)));
}

}  // namespace tensorferry
