// Whether two workers are close enough to share memory.
#pragma once

#include <string>

#include "proto/link.pb.h"

namespace tensorferry {

v1::HostIdentity ThisHost();

// Empty if the two are on one host, in the same namespaces, and run as one user.
std::string WhyNotSameHost(const v1::HostIdentity& a, const v1::HostIdentity& b);

}  // namespace tensorferry
