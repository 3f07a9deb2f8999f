#include "dataplane/backends/ucx/context.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "dataplane/backends/ucx/async_thread.h"
#include "dataplane/backends/ucx/cache_sweeper.h"
#include "dataplane/hardware/rdma_ports.h"
#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

// UCX takes these over when it loads, which is just before this runs. They are the host program's,
// unless the user asked UCX for its handlers.
[[gnu::constructor]] void GiveSignalsBack() {
  const auto restore = [](int signal) {
    struct sigaction current {};
    sigaction(signal, nullptr, &current);
    if (current.sa_handler != SIG_DFL && current.sa_handler != SIG_IGN) {
      ucs_debug_disable_signal(signal);
    }
  };
  const ucs_log_level_t level = ucs_global_opts.log_component.log_level;
  ucs_global_opts.log_component.log_level = UCS_LOG_LEVEL_ERROR;  // It warns of those it lacks.
  if (std::getenv("UCX_DEBUG_SIGNO") == nullptr) restore(SIGHUP);
  if (std::getenv("UCX_HANDLE_ERRORS") == nullptr && std::getenv("UCX_ERROR_SIGNALS") == nullptr) {
    for (int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) restore(signal);
  }
  ucs_global_opts.log_component.log_level = level;
}

// Older versions match a transport's keys without its prefix, and ignore them with it.
std::string KeyForLoadedVersion(const std::string& key) {
  if (LoadedUcxVersion() >= UcxVersion{1, 17}) return key;
  const bool of_memory_domain = key == "IB_GID_INDEX" || key == "IB_REG_METHODS" ||
                                key == "IB_FORK_INIT" || key == "IB_PCI_RELAXED_ORDERING";
  return std::string(absl::StripPrefix(key, of_memory_domain ? "IB_" : "TCP_"));
}

// Whether `setting` is to be applied, given the user's variables.
bool Prevails(const UcxSetting& setting) {
  if (setting.strength == UcxSetting::Strength::kDerived) return true;
  // A transport also reads its parent's keys under its own prefix.
  for (const std::string& name :
       {setting.key, absl::StrReplaceAll(setting.key, {{"MM_", "SYSV_"}, {"UD_", "UD_VERBS_"}})}) {
    const std::optional<std::string> theirs = UcxVariable(name);
    if (!theirs) continue;
    if (setting.strength == UcxSetting::Strength::kDefault) return false;
    const absl::StatusOr<uint64_t> size = ParseByteSize(*theirs);
    const bool same = size.ok() ? absl::StrCat(*size) == setting.value
                                : absl::StartsWithIgnoreCase(*theirs, setting.value);
    if (!same) {
      Log(LogLevel::kWarning, "UCX_", name, "=", *theirs, " is overridden with ", setting.value,
          ", without which a transfer could hang, crash or deliver wrong bytes");
    }
    break;
  }
  return true;
}

// Older versions have a second cache, beneath the one that RCACHE_ENABLE turns off.
bool CachesRegistrations(const std::vector<UcxSetting>& settings) {
  const std::string off_switch =
      LoadedUcxVersion() < kUcxWithNewProtocols ? "IB_REG_METHODS" : "RCACHE_ENABLE";
  return std::ranges::count(settings, off_switch, &UcxSetting::key) == 0;
}

}  // namespace

UcxVersion LoadedUcxVersion() {
  UcxVersion version;
  unsigned patch = 0;
  ucp_get_version(&version.major, &version.minor, &patch);
  return version;
}

absl::Status UcxError(std::string_view what, ucs_status_t status) {
  const std::string why = UcxComplaints::Take();
  return Error(absl::StatusCode::kUnavailable, Absl(what), ": ", ucs_status_string(status),
               why.empty() ? "" : " (" + why + ")");
}

absl::StatusOr<std::shared_ptr<UcxContext>> UcxContext::Create(std::vector<UcxSetting> settings,
                                                               Features features) {
  TakeOverUcxLog();
  const UcxComplaints complaints;

  ucp_config_t* raw_config = nullptr;
  if (ucs_status_t status = ucp_config_read(nullptr, nullptr, &raw_config); status != UCS_OK) {
    return UcxError("a UCX_* variable is wrong", status);
  }
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(raw_config,
                                                                            ucp_config_release);
  // Or UCX polls an unused interface from a thread of its own, which races with ours.
  settings.push_back({"ADAPTIVE_PROGRESS", "n", UcxSetting::Strength::kRequired});
  // Or registered pages are missing from a forked child, with whatever else lies on them. Any
  // context opens the RDMA devices, and the first decides for the whole process.
  if (std::error_code absent;
      KernelCopiesPinnedPages() && std::filesystem::exists("/dev/infiniband", absent))
    settings.push_back({"IB_FORK_INIT", "n", UcxSetting::Strength::kDefault});
  for (const UcxSetting& setting : settings) {
    if (!Prevails(setting)) continue;
    const auto& [key, value, strength] = setting;
    const ucs_status_t status =
        ucp_config_modify(config.get(), KeyForLoadedVersion(key).c_str(), value.c_str());
    if (status != UCS_OK) return UcxError(absl::StrCat("UCX refused ", key, "=", value), status);
  }

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  if (features == kWithRma) {
    params.features |= UCP_FEATURE_RMA;
    // Users register memory from their own threads.
    params.field_mask |= UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    params.mt_workers_shared = 1;
  }
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<UcxAsyncThread> thread, UcxAsyncThread::Get());
  ucp_context_h handle = nullptr;
  if (ucs_status_t status = ucp_init(&params, config.get(), &handle); status != UCS_OK) {
    return UcxError("UCX cannot open it", status);
  }
  std::shared_ptr<UcxContext> context(new UcxContext(handle),
                                      [thread](UcxContext* unused) { delete unused; });
  if (features == kWithRma && CachesRegistrations(settings)) {
    FERRY_ASSIGN_OR_RETURN(context->sweeper_, UcxCacheSweeper::Start(handle));
  }
  return context;
}

UcxContext::UcxContext(ucp_context_h handle) : handle_(handle) {}

UcxContext::~UcxContext() {
  sweeper_.reset();
  ucp_cleanup(handle_);
}

}  // namespace tensorferry
