#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/status_inventory.h"

namespace tensorferry {
namespace {

constexpr size_t kMaxWaitsShown = 20;

// A percentile of the last steps' latencies. Null if there are none.
Json StepMicroseconds(const SessionInfo& session, size_t percentile) {
  std::vector<absl::Duration> sorted = session.step_latencies;
  if (sorted.empty()) return {};
  std::sort(sorted.begin(), sorted.end());
  return absl::ToDoubleMicroseconds(sorted[sorted.size() * percentile / 100]);
}

Json ToJson(const ClusterInfo& cluster, const std::vector<OpInfo>& ops) {
  Json result = {{"workers", Json::array()}, {"sessions", Json::array()},
                 {"links", Json::array()},   {"ops", Json::array()},
                 {"waits", Json::array()},   {"waiting", cluster.waiting}};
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
                                 {"encrypted", link.path.encrypted},
                                 {"fallback_reason", link.path.fallback_reason},
                                 {"gpu", NameOf(link.path.gpu)},
                                 {"gpu_fallback_reason", link.path.gpu_fallback_reason}});
    }
  }
  for (const SessionInfo& session : cluster.sessions) {
    result["sessions"].push_back({{"name", session.name},
                                  {"version", session.version},
                                  {"members", session.members},
                                  {"nodes", session.nodes},
                                  {"steps", session.steps},
                                  {"failed_steps", session.failed_steps},
                                  {"step_p50_us", StepMicroseconds(session, 50)},
                                  {"step_p99_us", StepMicroseconds(session, 99)}});
  }
  for (const OpInfo& op : ops) {
    result["ops"].push_back({{"name", op.name},
                             {"kind", op.kind},
                             {"inputs", op.inputs},
                             {"outputs", op.outputs},
                             {"on_host", op.on_host},
                             {"on_gpu", op.on_gpu},
                             {"workers", op.workers}});
  }
  for (const WaitInfo& wait : cluster.waits) {
    result["waits"].push_back({{"worker", wait.worker},
                               {"session", wait.session},
                               {"what", wait.what},
                               {"cause", wait.cause},
                               {"seconds", absl::ToDoubleSeconds(wait.waited)}});
  }
  result.update(InventoryToJson(cluster));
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
  if (link.path.transport == Transport::kTcp || link.path.transport == Transport::kRdma)
    absl::StrAppend(&line, link.path.encrypted ? ", encrypted" : ", in clear");
  if (!link.path.fallback_reason.empty())
    absl::StrAppend(&line, "  (", link.path.fallback_reason, ")");
  if (link.path.gpu == GpuPath::kNone) return line;
  absl::StrAppend(&line, "  GPU: ", Absl(NameOf(link.path.gpu)));
  if (!link.path.gpu_fallback_reason.empty())
    absl::StrAppend(&line, " (", link.path.gpu_fallback_reason, ")");
  return line;
}

std::string DescribeGraph(const SessionInfo& session) {
  if (session.nodes == 0) return "";
  std::string text = absl::StrCat("  nodes ", session.nodes, "  steps ", session.steps, " (",
                                  session.failed_steps, " failed)");
  if (session.step_latencies.empty()) return text;
  return absl::StrFormat("%s  p50 %.0f us  p99 %.0f us", text,
                         StepMicroseconds(session, 50).get<double>(),
                         StepMicroseconds(session, 99).get<double>());
}

// Nothing unless workers have ops of their own.
std::string DescribeOps(const std::vector<OpInfo>& ops) {
  std::vector<std::string> lines;
  for (const OpInfo& op : ops) {
    if (op.workers.empty()) continue;
    if (op.kind != "kernel") {
      lines.push_back(absl::StrCat(op.name, "  ", op.kind, "  ", ListNames(op.workers)));
      continue;
    }
    lines.push_back(absl::StrCat(op.name, "(", absl::StrJoin(op.inputs, ", "), ") -> (",
                                 absl::StrJoin(op.outputs, ", "), ") ", op.on_host ? " CPU" : "",
                                 op.on_gpu ? " GPU" : "", "  ", ListNames(op.workers)));
  }
  return lines.empty() ? "" : "\n" + Section("Ops", lines);
}

std::string DescribeWaits(const ClusterInfo& cluster) {
  std::string text = absl::StrCat("\nWaiting (", cluster.waiting, ")");
  const size_t shown = std::min(cluster.waits.size(), kMaxWaitsShown);
  for (const WaitInfo& wait : std::span(cluster.waits).first(shown)) {
    absl::StrAppendFormat(&text, "\n  %.1f s  %s in %s  %s: %s", absl::ToDoubleSeconds(wait.waited),
                          Printable(wait.worker), Quoted(wait.session), Printable(wait.what),
                          Printable(wait.cause));
  }
  if (cluster.waiting > shown) absl::StrAppend(&text, "\n  and ", cluster.waiting - shown, " more");
  return text;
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
    sessions.push_back(absl::StrCat(
        Quoted(session.name), "  version ", session.version, DescribeGraph(session), "  ",
        session.members.empty() ? "no members" : absl::StrJoin(session.members, " ")));
  }
  return absl::StrCat(Section("Workers", workers), "\n", Section("Sessions", sessions), "\n",
                      Section("Links", links));
}

// `heading` goes before the text.
absl::Status Show(Client& client, const std::string& heading, Console& console) {
  const CallOptions call{.cancel = console.interrupt()};
  FERRY_ASSIGN_OR_RETURN(const ClusterInfo cluster, client.Describe(call));
  FERRY_ASSIGN_OR_RETURN(const auto ops, client.ListOps({}, call));
  console.Report(heading + ToText(cluster) + DescribeOps(ops) + InventoryToText(cluster) +
                     DescribeWaits(cluster),
                 ToJson(cluster, ops));
  return absl::OkStatus();
}

}  // namespace

absl::Status ShowStatus(const ClientOptions& options, Console& console) {
  FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect(options));
  return Show(client, "", console);
}

absl::Status WatchStatus(const ClientOptions& options, absl::Duration interval, Console& console) {
  FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect(options));
  const char* fresh_page = isatty(STDOUT_FILENO) == 1 ? "\x1b[H\x1b[2J" : "\n";
  const WaitLimit until_interrupted{.cancel = console.interrupt()};
  do {
    const std::string heading =
        absl::StrCat(fresh_page, Printable(options.master), " at ",
                     absl::FormatTime("%H:%M:%S", absl::Now(), absl::LocalTimeZone()), "\n");
    absl::Status status = Show(client, heading, console);
    if (until_interrupted.exhausted()) break;
    if (!status.ok() && !absl::IsDeadlineExceeded(status)) return status;
    if (!status.ok())
      console.Report(heading + Printable(Std(status.message())), ErrorObject(status));
    if (std::ferror(stdout) != 0) return absl::UnavailableError("cannot write to standard output");
  } while (until_interrupted.Pause(After(interval) - Now()));
  return absl::OkStatus();
}

}  // namespace tensorferry
