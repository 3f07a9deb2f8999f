#include "dataplane/hardware/rdma_fabric.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

#include "base/system.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

constexpr int kFullMember = 0x8000;

// Unset for "auto".
std::optional<int> NumberInVariable(const char* name, bool hexadecimal) {
  const char* text = std::getenv(name);
  int number = 0;
  if (text == nullptr) return std::nullopt;
  const bool valid =
      hexadecimal ? absl::SimpleHexAtoi(text, &number) : absl::SimpleAtoi(text, &number);
  return valid ? std::optional(number) : std::nullopt;
}

struct Gid {
  // An empty entry reads as zeros, and so does one of another network namespace.
  bool blank() const { return address.s6_addr32[2] == 0 && address.s6_addr32[3] == 0; }
  bool ipv4() const { return IN6_IS_ADDR_V4MAPPED(&address); }
  bool link_local() const { return IN6_IS_ADDR_LINKLOCAL(&address); }

  int index = 0;
  in6_addr address = {};
  std::string digits = {};  // All 32.
};

// Nothing beyond the table's end.
std::optional<Gid> ReadGid(const fs::path& port, int index) {
  const std::string text = ReadLine(absl::StrCat(port.string(), "/gids/", index));
  Gid gid{index};
  if (inet_pton(AF_INET6, text.c_str(), &gid.address) != 1) return std::nullopt;
  gid.digits = absl::StrReplaceAll(text, {{":", ""}});
  return gid;
}

// Version 2 before version 1, and then IPv4, routable IPv6 and link-local.
std::optional<Gid> BestRoceGid(const fs::path& port) {
  std::optional<Gid> best;
  int best_rank = INT32_MAX;
  for (int index = 0; best_rank > 0; ++index) {
    const std::optional<Gid> gid = ReadGid(port, index);
    if (!gid) break;
    if (gid->blank()) continue;
    const bool v2 = ReadLine(port / "gid_attrs/types" / absl::StrCat(index)) == "RoCE v2";
    const int rank = (v2 ? 0 : 3) + (gid->ipv4() ? 0 : gid->link_local() ? 2 : 1);
    if (rank >= best_rank) continue;
    best = gid;
    best_rank = rank;
  }
  return best;
}

// The first of which the port is a full member, or else the first of all.
std::optional<int> ReadPartition(const fs::path& port, std::optional<int> wanted) {
  std::optional<int> limited;
  int key = 0;
  for (int i = 0; absl::SimpleHexAtoi(ReadLine(port / "pkeys" / absl::StrCat(i)), &key); ++i) {
    const int partition = key & ~kFullMember;
    if (partition == 0 && limited) break;  // Each entry may cost a call to the card's firmware.
    if (partition == 0 || partition != wanted.value_or(partition)) continue;
    if ((key & kFullMember) != 0) return partition;
    limited = limited.value_or(partition);
  }
  return limited;
}

std::vector<std::string> ColumnsOf(const std::string& line) {
  return absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
}

// That of the interface's route to its own subnet. Without one, the address stands alone.
int Ipv4PrefixLength(const fs::path& net, const std::string& interface, uint32_t address) {
  std::ifstream routes(net / "route");
  for (std::string line; std::getline(routes, line);) {
    if (!line.starts_with(interface)) continue;
    const std::vector<std::string> columns = ColumnsOf(line);
    uint32_t destination = 0;
    uint32_t mask = 0;
    if (columns.size() >= 8 && columns[0] == interface && columns[2] == "00000000" &&
        absl::SimpleHexAtoi(columns[1], &destination) && absl::SimpleHexAtoi(columns[7], &mask) &&
        mask != 0 && (address & mask) == destination) {
      return std::popcount(mask);
    }
  }
  return 32;
}

int Ipv6PrefixLength(const fs::path& net, const Gid& gid) {
  std::ifstream addresses(net / "if_inet6");
  for (std::string line; std::getline(addresses, line);) {
    const std::vector<std::string> columns = ColumnsOf(line);
    int length = 0;
    if (columns.size() >= 3 && columns[0] == gid.digits && absl::SimpleHexAtoi(columns[2], &length))
      return length;
  }
  return 128;
}

std::string SubnetOf(const Gid& gid, const std::string& interface, const fs::path& net) {
  if (gid.link_local()) return kLinkLocalFabric;
  const int length = gid.ipv4() ? Ipv4PrefixLength(net, interface, gid.address.s6_addr32[3])
                                : Ipv6PrefixLength(net, gid);
  in6_addr subnet = gid.address;
  for (int bit = std::max(0, length) + (gid.ipv4() ? 96 : 0); bit < 128; ++bit)
    subnet.s6_addr[bit / 8] &= ~(0x80 >> bit % 8);
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(gid.ipv4() ? AF_INET : AF_INET6, &subnet.s6_addr[gid.ipv4() ? 12 : 0], text.data(),
            text.size());
  return absl::StrCat(text.data(), "/", length);
}

}  // namespace

FabricReader::FabricReader(fs::path root, std::optional<int> gid_index)
    : root_(std::move(root)),
      gid_index_(gid_index ? gid_index
                           : NumberInVariable("UCX_IB_GID_INDEX", /*hexadecimal=*/false)),
      partition_(NumberInVariable("UCX_IB_PKEY", /*hexadecimal=*/true)) {}

void FabricReader::Read(const fs::path& folder, RdmaPort& port) const {
  port.ethernet() ? ReadRoce(folder, port) : ReadInfiniBand(folder, port);
}

void FabricReader::ReadInfiniBand(const fs::path& folder, RdmaPort& port) const {
  const std::optional<Gid> gid = ReadGid(folder, gid_index_.value_or(0));
  if (!gid || gid->blank()) {
    port.obstacle = RdmaPort::Obstacle::kNoGid;
  } else if (const std::optional<int> partition = ReadPartition(folder, partition_)) {
    // Most fabrics keep the default prefix and partition, but each has its own subnet manager.
    port.fabric = absl::StrFormat("%s/pkey %#x/sm %s", gid->digits.substr(0, 16), *partition,
                                  ReadLine(folder / "sm_lid"));
  } else {
    port.obstacle = RdmaPort::Obstacle::kNoPartition;
  }
}

void FabricReader::ReadRoce(const fs::path& folder, RdmaPort& port) const {
  const std::optional<Gid> gid = gid_index_ ? ReadGid(folder, *gid_index_) : BestRoceGid(folder);
  if (!gid || gid->blank()) {
    port.obstacle = RdmaPort::Obstacle::kNoGid;
    return;
  }
  port.interface = ReadLine(folder / "gid_attrs/ndevs" / absl::StrCat(gid->index));
  port.fabric = SubnetOf(*gid, port.interface, root_ / "proc/net");
  if (!gid_index_ && ReadGid(folder, 0).value_or(Gid()).blank()) port.needed_gid_index = gid->index;
}

}  // namespace tensorferry
