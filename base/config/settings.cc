#include "base/config/settings.h"

#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

#include "base/config/setting_parsers.h"
#include "base/net/port_range.h"
#include "tensorferry/client.h"
#include "tensorferry/master.h"
#include "tensorferry/worker.h"

namespace tensorferry {
namespace {

using enum FlagScope;

// A row of the table. `field` gives the member that takes what `parse` returns.
template <typename Field, typename Parse>
struct Row {
  template <typename Options>
  operator Setting<Options>() const {  // NOLINT(google-explicit-constructor)
    const auto set = [*this](const std::string& text, Options& options) -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(field(options), parse(text));
      return absl::OkStatus();
    };
    const auto is_same_in = [*this](Options a, Options b) { return field(a) == field(b); };
    return {scope, flag, value_name, help, set, is_same_in};
  }

  FlagScope scope;
  const char* flag;
  const char* value_name;
  Field field;
  Parse parse;
  const char* help;
};
template <typename Field, typename Parse>
Row(FlagScope, const char*, const char*, Field, Parse, const char*) -> Row<Field, Parse>;

#define FERRY_FIELD(member) \
  [](auto& options) -> auto& { return options.member; }

constexpr char kInsecureHelp[] =
    "With neither a token nor mutual TLS, trust other users and allow other hosts";

absl::StatusOr<std::optional<bool>> ParseNoTasks(const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const bool no_tasks, ParseSwitch(text));
  return no_tasks ? std::optional(false) : std::nullopt;
}

absl::StatusOr<bool> ParseShutdownMode(const std::string& text) {
  const std::string mode =
      absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"_", "-"}, {" ", "-"}});
  if (mode == "drain" || mode == "wait-for-coordinator") return mode != "drain";
  return Invalid(Quoted(text), " is not a shutdown mode; choose drain or wait-for-coordinator");
}

std::vector<Setting<WorkerOptions>> MakeTable(const WorkerOptions* /*kind*/) {
  return {
      Row{kNamedWorker, "--master", "HOST:PORT", FERRY_FIELD(master), AsWritten(ParseAddress),
          "The master's address"},
      Row{kNamedWorker, "--name", "JOB/TASK", FERRY_FIELD(name), AsWritten(WorkerName::Parse),
          "This worker's name, such as trainer/0"},
      Row{kNamedWorker, "--metrics", "HOST[:PORT]", FERRY_FIELD(metrics), AsWritten(ParseAddress),
          "Serve Prometheus's metrics there (a free port)"},
      Row{kNetwork, "--transport", "NAME", FERRY_FIELD(transport), ParseTransport,
          "auto, rdma, shm or tcp (auto)"},
      Row{kNetwork, "--timeout", "SECONDS", FERRY_FIELD(timeout), ParseSeconds,
          "The longest that any one wait may take (600)"},
      // Not --listen: its variable, set for a master, would claim the master's port.
      Row{kNetwork, "--bind", "HOST:PORT", FERRY_FIELD(listen), AsWritten(ParseAddress),
          "Where to listen (a free port, on the route to the master)"},
      Row{kNetwork, "--advertise", "HOST:PORT", FERRY_FIELD(advertise), AnyText,
          "What peers dial; %port% is the bound port"},
      Row{kNetwork, "--data-interface", "LIST", FERRY_FIELD(data_interface), AnyText,
          "The interfaces for TCP, such as eth0,eth1 (the one that routes to the master)"},
      Row{kNetwork, "--encrypt", "on|off", FERRY_FIELD(encrypt), ParseSwitch,
          "on refuses RDMA; off leaves tensors in clear (with a token or TLS, TCP is encrypted)"},
      Row{kNetwork, "--ports", "FIRST-LAST", FERRY_FIELD(ports), AsWritten(PortRange::Parse),
          "The ports that it may take, such as 7500-7599 (any)"},
      Row{kRdma, "--rdma-devices", "LIST", FERRY_FIELD(rdma.devices), ParseTexts,
          "The RDMA ports to use, such as mlx5_0,mlx5_1:1 (the fastest and nearest)"},
      Row{kRdma, "--rdma-rails", "N", FERRY_FIELD(rdma.rails), NumberIn(1, 4),
          "The most ports for one transfer (2)"},
      Row{kRdma, "--rdma-gid-index", "N", FERRY_FIELD(rdma.gid_index), NumberIn(0, 255),
          "The GID index"},
      Row{kRdma, "--rdma-service-level", "N", FERRY_FIELD(rdma.service_level), NumberIn(0, 15),
          "The service level"},
      Row{kRdma, "--rdma-traffic-class", "N", FERRY_FIELD(rdma.traffic_class), NumberIn(0, 255),
          "The traffic class"},
      Row{kRdma, "--rdma-bind-progress", nullptr, FERRY_FIELD(rdma.bind_progress), ParseSwitch,
          "Keep the progress thread on the NUMA node of its ports"},
      Row{kNetwork, "--insecure", nullptr, FERRY_FIELD(insecure), ParseSwitch, kInsecureHelp},
      Row{kServer, "--gpus", "LIST", FERRY_FIELD(gpu.devices), ParseGpus,
          "The GPUs to use, such as 0,1 or none (all)"},
      Row{kServer, "--watchdog", "SECONDS", FERRY_FIELD(watchdog), ParseSeconds,
          "Stop once the master has been silent for this long (inf)"},
      Row{kServer, "--plugins", "LIST", FERRY_FIELD(plugins), ParseTexts,
          "Shared libraries with ops for graphs and jobs"},
      Row{kServer, "--no-tasks", nullptr, FERRY_FIELD(run_tasks), ParseNoTasks,
          "Run no tasks of jobs"},
      Row{kServer, "--data-dirs", "LIST", FERRY_FIELD(data_dirs), ParseTexts,
          "The folders that jobs' built-in sources and sink may use (all; with --insecure, none)"},
      Row{kServer, "--shutdown-mode", "MODE", FERRY_FIELD(shutdown.wait_for_coordinator),
          ParseShutdownMode, "On SIGTERM: drain, or wait-for-coordinator first (drain)"},
      Row{kServer, "--coordinator-timeout", "SECONDS", FERRY_FIELD(shutdown.coordinator_timeout),
          ParseSeconds, "How long to wait for the coordinator (60)"},
      Row{kServer, "--drain-timeout", "SECONDS", FERRY_FIELD(shutdown.drain_timeout), ParseSeconds,
          "How long the transfers under way then get (10)"},
  };
}

std::vector<Setting<MasterOptions>> MakeTable(const MasterOptions* /*kind*/) {
  return {
      Row{kServer, "--listen", "HOST:PORT", FERRY_FIELD(listen), AsWritten(ParseAddress),
          "Where to listen (127.0.0.1:7420); port 0 takes a free one"},
      Row{kServer, "--metrics", "HOST[:PORT]", FERRY_FIELD(metrics), AsWritten(ParseAddress),
          "Serve Prometheus's metrics and the workers' addresses there (port 7421)"},
      Row{kServer, "--insecure", nullptr, FERRY_FIELD(insecure), ParseSwitch, kInsecureHelp},
      Row{kServer, "--heartbeat-interval", "SECONDS", FERRY_FIELD(heartbeat_interval), ParseSeconds,
          "Time between a worker's heartbeats (1)"},
      Row{kServer, "--heartbeat-misses", "N", FERRY_FIELD(heartbeat_misses), NumberIn(2, 10'000),
          "Missed heartbeats after which a worker is removed (5)"},
      Row{kServer, "--session-lease", "SECONDS", FERRY_FIELD(session_lease), ParseSeconds,
          "How long a session that nobody holds is kept (60)"},
      Row{kServer, "--max-sessions", "N", FERRY_FIELD(max_sessions), NumberIn(1, 10'000'000),
          "The most sessions at once (10000)"},
      Row{kServer, "--state-dir", "DIR", FERRY_FIELD(state_dir), SomeText,
          "A folder in which sessions and jobs outlive the master"},
      // Not --watchdog: a master and its workers may share an environment.
      Row{kServer, "--idle-watchdog", "SECONDS", FERRY_FIELD(watchdog), ParseSeconds,
          "Stop once nobody has called for this long (inf)"},
  };
}

std::vector<Setting<ClientOptions>> MakeTable(const ClientOptions* /*kind*/) {
  return {
      Row{kNetwork, "--master", "HOST:PORT", FERRY_FIELD(master), AsWritten(ParseAddress),
          "The master's address"},
      Row{kNetwork, "--timeout", "SECONDS", FERRY_FIELD(timeout), ParseSeconds,
          "How long to wait for the master (10)"},
      Row{kNetwork, "--insecure", nullptr, FERRY_FIELD(insecure), ParseSwitch,
          "With neither a token nor TLS, trust another user's master and workers"},
  };
}

// The value without surrounding spaces; empty if the variable is unset.
std::string ReadVariable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return std::string(absl::StripAsciiWhitespace(value == nullptr ? "" : value));
}

// Leaves `options` as it is if the variable is unset, empty or malformed.
template <typename Options>
absl::Status ApplyVariable(const Setting<Options>& setting, Options& options) {
  const std::string name = VariableOf(setting.flag);
  const std::string text = ReadVariable(name);
  return text.empty() ? absl::OkStatus() : WithContext(name, setting.set(text, options));
}

template <typename Options>
Options FromVariables() {
  Options options = BuiltIn<Options>();
  for (const Setting<Options>& setting : SettingsOf<Options>()) {
    ApplyVariable(setting, options).IgnoreError();  // CheckVariables reports it.
  }
  return options;
}

}  // namespace

// These must name every member whose default comes from a variable. Its default initializer would
// otherwise call BuiltIn again, without end.

template <>
WorkerOptions BuiltIn() {
  return {.name = {},
          .master = {},
          .transport = Transport::kAuto,
          .timeout = kDefaultTimeout,
          .listen = {},
          .advertise = {},
          .data_interface = {},
          .ports = {},
          .metrics = {},
          .rdma = {},
          .gpu = {},
          .insecure = false,
          .encrypt = {},
          .watchdog = absl::InfiniteDuration(),
          .shutdown = {},
          .plugins = {},
          .run_tasks = {},
          .data_dirs = {}};
}

template <>
MasterOptions BuiltIn() {
  return {.listen = absl::StrCat("127.0.0.1:", kDefaultMasterPort),
          .insecure = false,
          .heartbeat_interval = absl::Seconds(1),
          .heartbeat_misses = 5,
          .session_lease = absl::Seconds(60),
          .max_sessions = 10'000,
          .state_dir = {},
          .watchdog = absl::InfiniteDuration(),
          .metrics = {}};
}

template <>
ClientOptions BuiltIn() {
  return {.master = {}, .timeout = kDefaultTimeout, .insecure = false};
}

std::string VariableOf(const std::string& flag) {
  const std::string name = absl::StrReplaceAll(absl::StripPrefix(flag, "--"), {{"-", "_"}});
  return "TENSORFERRY_" + absl::AsciiStrToUpper(name);
}

template <typename Options>
const std::vector<Setting<Options>>& SettingsOf() {
  static const auto* const table = new std::vector(MakeTable(static_cast<Options*>(nullptr)));
  return *table;
}

template <typename Options>
absl::Status CheckVariables(const Options& options) {
  const Options built_in = BuiltIn<Options>();
  Options scratch = built_in;
  for (const Setting<Options>& setting : SettingsOf<Options>()) {
    absl::Status status = ApplyVariable(setting, scratch);
    if (!status.ok() && setting.is_same_in(options, built_in)) return status;
  }
  return absl::OkStatus();
}

template const std::vector<Setting<WorkerOptions>>& SettingsOf();
template const std::vector<Setting<MasterOptions>>& SettingsOf();
template const std::vector<Setting<ClientOptions>>& SettingsOf();
template absl::Status CheckVariables(const WorkerOptions&);
template absl::Status CheckVariables(const MasterOptions&);
template absl::Status CheckVariables(const ClientOptions&);

WorkerOptions internal::WorkerDefaults() { return FromVariables<WorkerOptions>(); }
MasterOptions internal::MasterDefaults() { return FromVariables<MasterOptions>(); }
ClientOptions internal::ClientDefaults() { return FromVariables<ClientOptions>(); }

Credentials Credentials::FromEnvironment() {
  const auto read = [](const char* flag) { return ReadVariable(VariableOf(flag)); };
  // Only a clear "no" counts as off: a misspelling must not turn the check of callers off.
  const std::string mutual = read("tls-mutual");
  bool on = true;
  const bool off = mutual.empty() || absl::EqualsIgnoreCase(mutual, "off") ||
                   (absl::SimpleAtob(mutual, &on) && !on);
  return {read("token"),
          read("token-file"),
          {read("tls-ca"), read("tls-cert"), read("tls-key"), read("tls-server-name"), !off}};
}

}  // namespace tensorferry
