#include "tests/fabric/line_rate/causes.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

#include "base/text.h"
#include "dataplane/hardware/pci_topology.h"

namespace tensorferry::fabric {
namespace {

using absl::StrCat;
using absl::StrFormat;
using Causes = std::vector<Cause>;

// Whether two rates differ by more than runs do.
bool IsWellBelow(double rate, double other) { return rate < 0.9 * other; }

double CappedBy(const PcieFacts& pcie, double gigabits) {
  return pcie.gigabits > 0 ? std::min(pcie.gigabits, gigabits) : gigabits;
}

bool IsEmulated(const Measurement& m) {
  return std::ranges::any_of(m.hosts, [](const HostFacts& host) {
    return std::ranges::any_of(host.cards, &CardFacts::emulated);
  });
}

// What makes the other evidence beside the point.
std::optional<Cause> WrongPath(const Measurement& m) {
  if (!m.error.empty()) return Cause{"failed", m.error};
  if (m.transport == "shm")
    return Cause{"one host", "Both ends are on one host, and used its shared memory."};
  if (m.transport != "rdma") return Cause{"fell back to TCP", m.fallback_reason};
  if (m.gpu && m.gpu_path != "gpudirect")
    return Cause{"staged", "GPU memory passed through the host's: " + m.fallback_reason};
  return std::nullopt;
}

void BlamePcie(const std::string& device, const PcieFacts& pcie, double port, Causes& causes) {
  // Headers and acknowledgements take about a tenth of a PCIe link.
  if (pcie.gigabits == 0 || 0.9 * pcie.gigabits >= kGoal * port) return;
  if (pcie.gigabits < pcie.capable_gigabits) {
    causes.push_back({"degraded PCIe link",
                      StrFormat("The way from %s to the CPU carries %.0f Gbit/s, and the device "
                                "could do %.0f. Check its slot with `lspci -vv`.",
                                device, pcie.gigabits, pcie.capable_gigabits)});
  } else {
    causes.push_back({"PCIe is the limit",
                      StrFormat("%s has %.0f Gbit/s of PCIe for a port of %.0f, and PCIe's own "
                                "packets take about a tenth of that.",
                                device, pcie.gigabits, port)});
  }
}

void BlameGpu(const HostFacts& host, int index, const CardFacts& card, Causes& causes) {
  const std::string gpu = StrCat("GPU ", index, " of ", host.name);
  const PcieFacts& pcie = host.gpus.at(index);
  if (card.gpu_distances.at(index) != static_cast<int>(PciDistance::kSameSwitch)) {
    causes.push_back({"GPU far from the card",
                      StrCat(gpu, " shares no PCIe switch with ", card.name,
                             ", so their traffic crosses the CPU. See `nvidia-smi topo -m`.")});
  } else if (pcie.acs || card.pcie.acs) {
    causes.push_back({"ACS", StrCat("The PCIe switch sends the traffic between ", gpu, " and ",
                                    card.name, " through the CPU. Turn ACS off, or ATS on.")});
  }
  BlamePcie(gpu, pcie, card.gigabits, causes);
}

// What slows any program.
void BlameHardware(const Measurement& m, const HostFacts& host, const CardFacts& card,
                   Causes& causes) {
  const std::string where = StrCat(card.name, " of ", host.name);
  if (!card.errors.empty()) {
    causes.push_back({"errors or congestion",
                      StrCat("Counters of ", where, " rose: ",
                             absl::StrJoin(card.errors, ", ", absl::PairFormatter(" by ")),
                             ". Check its cable and switch port, and on RoCE, PFC and ECN.")});
  }
  BlamePcie(where, card.pcie, card.gigabits, causes);
  if (card.mtu > 0 && card.mtu < 4096) {
    causes.push_back({"small MTU", StrCat(where, " has an MTU of ", card.mtu,
                                          ", not 4096. RoCE needs 4200 on the interface and the "
                                          "switches for that.")});
  }
  const bool host_memory_is_as_slow =
      m.in_host_memory > 0 && !IsWellBelow(m.gigabits, m.in_host_memory);
  if (m.gpu && !host_memory_is_as_slow) BlameGpu(host, *m.gpu, card, causes);
  if (!m.gpu && card.far_from_cores) {
    causes.push_back({"far NUMA node", StrCat("None of this run's cores is on the NUMA node of ",
                                              where, ". Give it the whole host.")});
  }
  if (card.pcie.iommu) {
    causes.push_back({"IOMMU", StrCat("The IOMMU translates the addresses of ", where,
                                      ". Boot with `iommu=pt`.")});
  }
}

// What slows Tensorferry, and not ib_read_bw.
void BlameSoftware(const Measurement& m, Causes& causes) {
  if (IsWellBelow(m.gigabits, m.at_largest_size)) {
    causes.push_back({"small messages",
                      "The largest size is faster, so the CPU's work for each "
                      "message is the limit. Send more at once."});
  }
  for (const HostFacts& host : m.hosts) {
    if (host.locked_memory >= 0 && IsTight(host.locked_memory)) {
      causes.push_back(
          {"locked-memory limit",
           StrCat(host.name, " may lock ", FormatByteSize(host.locked_memory),
                  ", and registering is not cached under such a limit. Raise `ulimit -l` "
                  "to `unlimited`.")});
    }
    if (host.cores < kEnoughCores) {
      causes.push_back({"few cores", StrCat("This run has only ", host.cores, " of the cores of ",
                                            host.name, ". Give it ", kEnoughCores, " or more.")});
    }
  }
}

}  // namespace

double LineRate(const Measurement& measurement) {
  std::vector<double> ends;
  for (const HostFacts& host : measurement.hosts) {
    double sum = 0;
    for (const CardFacts& card : host.cards) sum += CappedBy(card.pcie, card.gigabits);
    ends.push_back(measurement.gpu ? CappedBy(host.gpus.at(*measurement.gpu), sum) : sum);
  }
  return std::ranges::min(ends);
}

bool ReachesGoal(const Measurement& measurement) {
  const double line = LineRate(measurement);
  return !WrongPath(measurement) && !IsEmulated(measurement) && line > 0 &&
         measurement.gigabits >= kGoal * line;
}

std::vector<Cause> LikelyCauses(const Measurement& m) {
  if (ReachesGoal(m)) return {};
  if (const std::optional<Cause> cause = WrongPath(m)) return {*cause};
  if (IsEmulated(m))
    return {{"emulated card", "The CPU does this card's work, and its rate is only a label."}};

  Causes hardware;
  for (const HostFacts& host : m.hosts) {
    for (const CardFacts& card : host.cards) BlameHardware(m, host, card, hardware);
  }
  Causes causes;
  const bool has_baseline = m.ib_read_bw > 0;
  const bool baseline_is_low = m.ib_read_bw < kGoal * LineRate(m);
  const bool is_as_low = has_baseline && baseline_is_low && m.gigabits >= kGoal * m.ib_read_bw;
  if (is_as_low) {
    causes.push_back({"fabric or host", "ib_read_bw is as slow, so Tensorferry is not the cause."});
  } else {
    BlameSoftware(m, causes);
    if (has_baseline && causes.empty()) {
      causes.push_back({"Tensorferry",
                        "ib_read_bw is faster on the same ports, and no setting "
                        "explains that. Please send us this report."});
    }
  }
  // Hardware on which ib_read_bw reaches the goal is good enough.
  if (baseline_is_low) causes.insert(causes.end(), hardware.begin(), hardware.end());
  if (m.spread > 0.2) {
    causes.push_back({"unsteady",
                      "The repeats differ by more than a fifth. Other work may share "
                      "the hosts or the fabric."});
  }
  if (causes.empty()) {
    causes.push_back({"unknown",
                      "Nothing stands out, and there is no figure from ib_read_bw to "
                      "tell the fabric's limit from Tensorferry's."});
  }
  return causes;
}

}  // namespace tensorferry::fabric
