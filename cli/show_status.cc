#include "absl/strings/str_join.h"

#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"

namespace tensorferry {
namespace {

using Json = nlohmann::ordered_json;

Json ToJson(const ClusterInfo& cluster) {
  Json result = {{"workers", Json::array()}, {"sessions", Json::array()}, {"links", Json::array()}};
  for (const WorkerInfo& worker : cluster.workers) {
    result["workers"].push_back(
        {{"name", worker.name},
         {"address", worker.address},
         {"devices", worker.devices},
         {"lame_duck", worker.lame_duck},
         {"sessions", worker.sessions},
         {"error",
          worker.reachable.ok() ? Json() : Json(std::string(worker.reachable.message()))}});
    for (const LinkInfo& link : worker.links) {
      result["links"].push_back({{"worker", worker.name},
                                 {"peer", link.peer},
                                 {"transport", NameOf(link.path.transport)},
                                 {"interface", link.path.interface},
                                 {"fallback_reason", link.path.fallback_reason},
                                 {"gpu", NameOf(link.path.gpu)},
                                 {"gpu_fallback_reason", link.path.gpu_fallback_reason}});
    }
  }
  for (const SessionInfo& session : cluster.sessions) {
    result["sessions"].push_back(
        {{"name", session.name}, {"version", session.version}, {"members", session.members}});
  }
  return result;
}

std::string Section(const char* title, const std::vector<std::string>& lines) {
  std::string text = absl::StrCat(title, " (", lines.size(), ")");
  for (const std::string& line : lines) absl::StrAppend(&text, "\n  ", Printable(line));
  return text;
}

std::string DescribeLink(const WorkerInfo& worker, const LinkInfo& link) {
  std::string line =
      absl::StrCat(worker.name, " -> ", link.peer, "  ", Absl(NameOf(link.path.transport)));
  if (!link.path.interface.empty()) absl::StrAppend(&line, " on ", link.path.interface);
  if (!link.path.fallback_reason.empty())
    absl::StrAppend(&line, "  (", link.path.fallback_reason, ")");
  if (link.path.gpu == GpuPath::kNone) return line;
  absl::StrAppend(&line, "  GPU: ", Absl(NameOf(link.path.gpu)));
  if (!link.path.gpu_fallback_reason.empty())
    absl::StrAppend(&line, " (", link.path.gpu_fallback_reason, ")");
  return line;
}

std::string ToText(const ClusterInfo& cluster) {
  std::vector<std::string> workers;
  std::vector<std::string> sessions;
  std::vector<std::string> links;
  for (const WorkerInfo& worker : cluster.workers) {
    workers.push_back(
        absl::StrCat(worker.name, "  ", worker.address, "  ", absl::StrJoin(worker.devices, " "),
                     worker.lame_duck ? "  lame duck" : "",
                     worker.reachable.ok() ? "" : "  not answering: ", worker.reachable.message()));
    for (const LinkInfo& link : worker.links) links.push_back(DescribeLink(worker, link));
  }
  sessions.reserve(cluster.sessions.size());
  for (const SessionInfo& session : cluster.sessions) {
    sessions.push_back(
        absl::StrCat(Quoted(session.name), "  version ", session.version, "  ",
                     session.members.empty() ? "no members" : absl::StrJoin(session.members, " ")));
  }
  return absl::StrCat(Section("Workers", workers), "\n", Section("Sessions", sessions), "\n",
                      Section("Links", links));
}

}  // namespace

absl::Status ShowStatus(const ClientOptions& options, Console& console) {
  FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect(options));
  FERRY_ASSIGN_OR_RETURN(const ClusterInfo cluster,
                         client.Describe({.cancel = console.interrupt()}));
  console.Report(ToText(cluster), ToJson(cluster));
  return absl::OkStatus();
}

}  // namespace tensorferry
