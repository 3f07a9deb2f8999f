#include "dataplane/backends/ucx/rdma/settings.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "dataplane/transport/ucx_variables.h"

namespace tensorferry {
namespace {

using enum UcxSetting::Strength;
using UcxSettings = std::vector<UcxSetting>;

// UCX's two kinds of RC, each with the names that cover it.
std::vector<std::string> VerbsRcNames() { return {"ib", "rc", "rc_v", "rc_verbs"}; }
std::vector<std::string> Mlx5RcNames() { return {"ib", "rc", "rc_x", "rc_mlx5"}; }

// Closing an endpoint stops its peer's reads on RC, but not on DC.
const char* AllowedRc() {
  const bool verbs = UcxAllowsTransport(VerbsRcNames());
  return verbs == UcxAllowsTransport(Mlx5RcNames()) ? "rc" : verbs ? "rc_v" : "rc_x";
}

void AddAddressing(const PortSetup& setup, UcxSettings& settings) {
  const auto add = [&](const char* key, const std::optional<int>& value) {
    if (value) settings.push_back({key, absl::StrCat(*value), kDerived});
  };
  add("IB_GID_INDEX", setup.options.gid_index ? setup.options.gid_index : setup.needed_gid_index);
  add("IB_SL", setup.options.service_level);
  add("IB_TRAFFIC_CLASS", setup.options.traffic_class);
  // UCX's own check misses multipath routes, and routes that are younger than its first look. Our
  // probe decides instead.
  if (setup.version >= UcxVersion{1, 19} && setup.ethernet)
    settings.push_back({"IB_ROCE_REACHABILITY_MODE", "all", kDefault});
  // With the check, some RoCE devices never finish connecting.
  if (setup.version < kUcxWithNewProtocols && setup.ethernet)
    settings.push_back({"UD_ETH_DGID_CHECK", "n", kDefault});
}

void AddReading(const PortSetup& setup, UcxSettings& settings) {
  // Left alone, UCX may copy what it could read in place, and a region's end can cut a run
  // anywhere. The threshold would also keep short messages from going inline, unless their protocol
  // is ruled out.
  const bool chooses_protocols =
      setup.version >= kUcxWithNewProtocols && !UcxVariableIsOff("PROTO_ENABLE");
  settings.push_back({"ZCOPY_THRESH", chooses_protocols ? "1" : "1k", kDefault});
  if (chooses_protocols) {
    settings.push_back({"PROTOS", "^am/egr/*zcopy*", kRequired});
    settings.push_back({"IB_TX_INLINE_RESP", "0", kDefault});  // Or the shortest reads are copied.
  }
  if (!IsTight(setup.locked_memory_limit))
    settings.push_back({"IB_TX_QUEUE_LEN", absl::StrCat(kSendQueueLength), kDefault});
  // One queue pair does not fill an NDR port or a bond. UCX opens no more than the port has paths.
  if (setup.version >= kUcxWithNewProtocols) settings.push_back({"MAX_RMA_RAILS", "4", kDefault});
  // An emulated read is served by the owner's CPU, which checks neither key nor bounds.
  if (setup.version >= UcxVersion{1, 21})
    settings.push_back({"PROTO_EMULATION_ENABLE", "n", kRequired});
  // UCX then registers everything a second time, strictly ordered, and a limit counts both.
  if (setup.version >= UcxVersion{1, 15} && !setup.locked_memory_limit)
    settings.push_back({"IB_PCI_RELAXED_ORDERING", "try", kDefault});
}

void AddCache(const PortSetup& setup, UcxSettings& settings) {
  // Older versions have a second cache beneath, which alone can be bounded.
  const bool two_caches = setup.version < kUcxWithNewProtocols;
  const std::optional<uint64_t> limit = setup.locked_memory_limit;
  // A cache that cannot see memory being unmapped would serve stale pages, and under a tight limit
  // it would take what UCX's own buffers need.
  if (IsTight(limit) || UcxVariableIsOff("RCACHE_ENABLE") || !setup.sees_unmapping) {
    settings.push_back({"RCACHE_ENABLE", "n", kRequired});
    if (two_caches) settings.push_back({"IB_REG_METHODS", "direct", kRequired});
    return;
  }
  if (limit) {
    // UCX evicts only after it has registered, and on some processors it registers twice.
    const uint64_t share = *limit / 4 / std::max<size_t>(1, setup.ports_sharing_limit);
    settings.push_back({"RCACHE_MAX_SIZE", absl::StrCat(share), kDefault});
    if (two_caches) settings.push_back({"RCACHE_ENABLE", "n", kRequired});
  }
  // The parent keeps its pages, so its registrations stay good.
  if (setup.kernel_copies_pinned_pages && !two_caches)
    settings.push_back({"RCACHE_PURGE_ON_FORK", "n", kDefault});
}

}  // namespace

absl::Status CheckUcxAllowsRc() {
  if (UcxAllowsTransport(Mlx5RcNames())) return absl::OkStatus();
  return CheckUcxAllows(VerbsRcNames(), "rc");
}

std::vector<UcxSetting> SettingsFor(const PortSetup& setup) {
  UcxSettings settings = {
      {"TLS", absl::StrCat(AllowedRc(), setup.gpudirect ? ",cuda_copy" : ""), kDerived},
      {"NET_DEVICES", setup.port, kDerived},
      // Packets would overtake each other.
      {"MAX_EAGER_RAILS", "1", kRequired},
      // Links have pings of their own. UCX aborts the process if a keepalive cannot be sent, and
      // 1.13 also if a link closes before its keepalive has connected.
      {"KEEPALIVE_INTERVAL", "inf", kRequired},
  };
  AddAddressing(setup, settings);
  AddReading(setup, settings);
  AddCache(setup, settings);
  // Or UCX tries out an allocation on the GPU, and freeing it waits for all of the GPU's work.
  if (setup.gpudirect && setup.version >= UcxVersion{1, 18})
    settings.push_back({"RNDV_FRAG_MEM_TYPES", "host", kRequired});
  // We choose the ranges. Without its hooks on the driver, UCX would not find an allocation that is
  // younger than its first registration, and fail.
  if (setup.gpudirect) settings.push_back({"MEMTYPE_REG_WHOLE_ALLOC_TYPES", "", kRequired});
  if (IsTight(setup.locked_memory_limit)) {  // UCX's usual queues pin more than 64 MiB.
    settings.insert(settings.end(), {{"IB_RX_QUEUE_LEN", "512", kDefault},
                                     {"IB_RX_BUFS_GROW", "576", kDefault},
                                     {"IB_TX_BUFS_GROW", "128", kDefault}});
  }
  return settings;
}

}  // namespace tensorferry
