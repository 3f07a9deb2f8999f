#pragma once

#include <cstddef>

#include "tensorferry/path.h"

namespace tensorferry {

// Null for a number that is no Transport. With no default, -Wswitch notices a missing one.
constexpr const char* NameOrNull(Transport transport) {
  // clang-format off
  switch (transport) {
    case Transport::kAuto: return "auto";
    case Transport::kShm: return "shm";
    case Transport::kRdma: return "rdma";
    case Transport::kTcp: return "tcp";
    case Transport::kLocal: return "local";
  }
  // clang-format on
  return nullptr;
}

// How many values Transport has. They are numbered from 0, without gaps.
constexpr size_t CountTransports(size_t known = 0) {
  return NameOrNull(static_cast<Transport>(known)) != nullptr ? CountTransports(known + 1) : known;
}

}  // namespace tensorferry
