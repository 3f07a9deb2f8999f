// The sys, proc and dev folders of a host with RDMA cards and GPUs.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#include "base/system.h"
#include "dataplane/hardware/rail_plan.h"

namespace tensorferry {

class MadeUpHost {
 public:
  struct Card {
    std::string name;
    int gigabits = 400;
    int pci_switch = 0;  // Four on each NUMA node.
    std::string state = "4: ACTIVE";
    bool has_device_node = true;
  };

  MadeUpHost() = default;
  MadeUpHost(const MadeUpHost&) = delete;
  ~MadeUpHost() { std::filesystem::remove_all(root_); }

  void AddInfiniBand(const Card& card, int subnet_manager = 1) {
    const std::string port = AddCard(card, "InfiniBand");
    Write(port + "gids/0", "fe80:0000:0000:0000:0002:c903:0000:0001");
    Write(port + "pkeys/0", "0xffff");
    Write(port + "sm_lid", absl::StrFormat("%#x", subnet_manager));
  }

  // At 10.`plane`.`subnet`.1/24. The GIDs before `first_gid` are another namespace's.
  void AddRoce(const Card& card, int plane, int subnet = 0, int first_gid = 0) {
    AddCard(card, "Ethernet");
    for (int i = 0; i < first_gid + 8; ++i) SetGid(card.name, i, kBlankGid);
    const std::string ipv4 =
        absl::StrFormat("0000:0000:0000:0000:0000:ffff:0a%02x:%02x01", plane, subnet);
    for (int v2 : {0, 1}) {
      SetGid(card.name, first_gid + v2, "fe80:0000:0000:0000:0002:c9ff:fe00:0001", v2 == 1);
      SetGid(card.name, first_gid + 2 + v2, ipv4, v2 == 1);
    }
    absl::StrAppendFormat(&routes_, "net_%s\t00%02X%02X0A\t00000000\t0001\t0\t0\t0\t00FFFFFF\n",
                          card.name, subnet, plane);
    Write("proc/net/route", routes_);
  }

  void SetGid(const std::string& card, int index, const std::string& gid, bool v2 = true) {
    const std::string port = PortOf(card);
    Write(absl::StrCat(port, "gids/", index), gid);
    Write(absl::StrCat(port, "gid_attrs/types/", index), v2 ? "RoCE v2" : "IB/RoCE v1");
    Write(absl::StrCat(port, "gid_attrs/ndevs/", index), "net_" + card);
  }

  // Returns its PCI address.
  std::string AddGpu(int pci_switch) {
    std::string address = absl::StrCat("gpu", gpus_++);
    Plug("sys/bus/pci/devices/" + address, address, pci_switch);
    return address;
  }

  void Write(const std::string& path, const std::string& line) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << line << "\n";
  }

  std::vector<RdmaPort> Ports(std::optional<int> gid_index = {}) const {
    return ListRdmaPorts(gid_index, root_);
  }
  absl::StatusOr<PortOffer> Offer(const PortWishes& wishes = {}) const {
    return OfferPorts(Ports(), wishes, root_ / "sys");
  }

  const std::filesystem::path& root() const { return root_; }
  static std::string PortOf(const std::string& card) {
    return "sys/class/infiniband/" + card + "/ports/1/";
  }

  static constexpr char kBlankGid[] = "0000:0000:0000:0000:0000:0000:0000:0000";

 private:
  void Plug(const std::string& link, const std::string& name, int pci_switch) const {
    const std::string device = absl::StrCat("sys/devices/pci0000:", pci_switch, "/switch/", name);
    Write(device + "/numa_node", absl::StrCat(pci_switch / 4));
    std::filesystem::create_directories((root_ / link).parent_path());
    std::filesystem::create_directory_symlink(root_ / device, root_ / link);
  }

  std::string AddCard(const Card& card, const char* link_layer) {
    std::string port = PortOf(card.name);
    Plug("sys/class/infiniband/" + card.name + "/device", card.name, card.pci_switch);
    Write(port + "state", card.state);
    Write(port + "rate", absl::StrCat(card.gigabits, " Gb/sec (4X)"));
    Write(port + "link_layer", link_layer);
    const std::string node = absl::StrCat("uverbs", cards_++);
    Write("sys/class/infiniband_verbs/" + node + "/ibdev", card.name);
    if (card.has_device_node) Write("dev/infiniband/" + node, "");
    return port;
  }

  const std::filesystem::path root_ =
      std::filesystem::temp_directory_path() / absl::StrCat("host-", RandomId());
  std::string routes_ = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n";
  int cards_ = 0;
  int gpus_ = 0;
};

}  // namespace tensorferry
