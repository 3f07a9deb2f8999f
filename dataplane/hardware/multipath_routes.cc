#include "dataplane/hardware/multipath_routes.h"

#include <arpa/inet.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"

#include "base/system.h"

namespace tensorferry {
namespace {

std::vector<std::string> InterfacesOfHops(const rtattr* attribute) {
  std::vector<std::string> interfaces;
  int left = RTA_PAYLOAD(attribute);
  for (const auto* hop = static_cast<const rtnexthop*>(RTA_DATA(attribute));
       left > 0 && RTNH_OK(hop, left); left -= RTNH_ALIGN(hop->rtnh_len), hop = RTNH_NEXT(hop)) {
    std::array<char, IF_NAMESIZE> name{};
    if (if_indextoname(hop->rtnh_ifindex, name.data()) != nullptr &&
        std::ranges::count(interfaces, std::string(name.data())) == 0) {
      interfaces.emplace_back(name.data());
    }
  }
  return interfaces;
}

// It has no interfaces if it is an ordinary route.
MultipathRoute ParseRoute(const nlmsghdr* message) {
  const auto* header = static_cast<const rtmsg*>(NLMSG_DATA(message));
  MultipathRoute route{"default", {}};
  if (header->rtm_family != AF_INET && header->rtm_family != AF_INET6) return route;
  int left = static_cast<int>(RTM_PAYLOAD(message));
  for (const rtattr* attribute = RTM_RTA(header); RTA_OK(attribute, left);
       attribute = RTA_NEXT(attribute, left)) {
    if (attribute->rta_type == RTA_MULTIPATH) route.interfaces = InterfacesOfHops(attribute);
    if (attribute->rta_type != RTA_DST) continue;
    std::array<char, INET6_ADDRSTRLEN> text{};
    inet_ntop(header->rtm_family, RTA_DATA(attribute), text.data(), text.size());
    route.destination = absl::StrCat(text.data(), "/", header->rtm_dst_len);
  }
  return route;
}

}  // namespace

std::vector<MultipathRoute> ListMultipathRoutes() {
  const FileDescriptor kernel(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  struct {
    nlmsghdr header;
    rtmsg route;
  } request{};
  request.header.nlmsg_len = sizeof(request);
  request.header.nlmsg_type = RTM_GETROUTE;
  request.header.nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP;
  std::vector<MultipathRoute> routes;
  if (!kernel.valid() || send(kernel.get(), &request, sizeof(request), 0) < 0) return routes;
  std::vector<nlmsghdr> buffer((32 << 10) / sizeof(nlmsghdr));  // The most that it sends at once.
  while (true) {
    ssize_t left = recv(kernel.get(), buffer.data(), buffer.size() * sizeof(nlmsghdr), 0);
    if (left <= 0) return routes;
    for (const nlmsghdr* message = buffer.data(); NLMSG_OK(message, left);
         message = NLMSG_NEXT(message, left)) {
      if (message->nlmsg_type != RTM_NEWROUTE) return routes;  // The end, or an error.
      MultipathRoute route = ParseRoute(message);
      if (!route.interfaces.empty()) routes.push_back(std::move(route));
    }
  }
}

}  // namespace tensorferry
