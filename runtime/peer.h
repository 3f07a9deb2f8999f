#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"

#include "base/device_name.h"
#include "base/recycling.h"
#include "dataplane/link.h"

namespace tensorferry {

class Operation;

// What one session knows of one worker name, whoever holds it at the moment.
struct Peer {
  bool present() const { return member_id != 0; }

  std::string session;  // For errors.
  std::string text;     // The name in full.
  WorkerName name;
  bool is_anyone = false;  // Stands for every source.

  uint64_t member_id = 0;  // 0 before it joins and after it departs.
  absl::Status departure;  // Why it is gone; OK if it is present or still to come.
  PeerAddress address;
  std::vector<DeviceId> devices;

  std::shared_ptr<Link> link;
  std::shared_ptr<SendChannel> outbound;
  std::shared_ptr<ReceiveChannel> inbound;
  std::unique_ptr<Inbox> inbox;

  RecyclingList<Operation*> operations;  // The unfinished ones that name it, oldest first.
  absl::flat_hash_set<std::string> streams_ended_here;
};

// A parsed `to` or `source`.
struct Endpoint {
  std::shared_ptr<Peer> peer;
  std::optional<DeviceId> device;
};

}  // namespace tensorferry
