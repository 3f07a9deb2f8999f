#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string_view>

#include "dataplane/backends/ucx/connection.h"
#include "dataplane/backends/ucx/rdma/registrar.h"
#include "dataplane/transfer/one_sided_reader.h"

namespace tensorferry {

// One rail of an RdmaConnection: a connection between two ports, which can also read the peer's
// memory with one-sided gets. Used under the engine lock.
class RailConnection : public UcxConnection {
 public:
  using Get = OneSidedReader::Get;

  // The key of a peer's RailRegion.
  struct Key : OneSidedReader::RemoteKey {
    uint32_t place = 0;
    std::vector<std::shared_ptr<ucp_rkey>> by_rail;  // Null for those that its place does not use.
  };

  // Gets that one rail is to make.
  struct Stripe {
    std::span<const Get> gets;  // With a Key and a RailRegion each, all on one device.
    size_t size;                // Of them all.
    size_t rail;                // This rail's index in those keys, and its port's in those regions.
    size_t port;
    std::shared_ptr<const void> hold;  // Dropped, from outside UCX, once no get writes any more.
  };

  using UcxConnection::UcxConnection;
  using UcxConnection::worker;

  // Null if the rail has failed, or does now.
  std::shared_ptr<ucp_rkey> Unpack(std::string_view key) REQUIRES_ENGINE;
  // If a get fails, so does the rail.
  void Read(Stripe stripe) REQUIRES_ENGINE;

  size_t bytes_in_flight() const { return bytes_in_flight_; }
  // When a stripe last ended.
  Instant read_at() const { return read_at_; }
  // How many calls in a row have found reads in flight, and none ended since the call before.
  int CountStalls();

 private:
  struct Reading : Stripe {
    RailConnection& connection;
    size_t unfinished = 1;  // One more than its gets in flight, while some have not started.
  };

  bool reading() const override { return bytes_in_flight_ > 0; }
  void StartGets() REQUIRES_ENGINE;
  void StartGetsOf(Reading& stripe, size_t count) REQUIRES_ENGINE;
  static void OnGetDone(void* request, ucs_status_t status, void* stripe) REQUIRES_ENGINE;
  void End(Reading* stripe) REQUIRES_ENGINE;

  std::deque<Reading*> waiting_;  // Each is deleted when it ends.
  size_t gets_in_flight_ = 0;
  bool starting_ = false;
  size_t bytes_in_flight_ = 0;
  Instant read_at_;
  int stalls_ = 0;
};

}  // namespace tensorferry
