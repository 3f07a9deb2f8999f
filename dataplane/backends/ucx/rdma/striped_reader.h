#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "dataplane/backends/ucx/rdma/rail_probe.h"
#include "dataplane/backends/ucx/rdma/registrar.h"
#include "dataplane/transfer/one_sided_reader.h"

namespace tensorferry {

// Shares each read among the rails that lie between its two ends' places. An RdmaConnection owns
// it. Used under the engine lock.
class StripedReader : public OneSidedReader {
 public:
  StripedReader(const LinkPorts& ports, RailRegistrar::Setup setup)
      : ports_(ports), registrar_(std::move(setup)) {}

  // Before any read.
  void SetRails(std::vector<RailEnd> rails);
  void Close() REQUIRES_ENGINE { keys_ = {}; }
  bool met_other_gpu() const { return registrar_.met_other_gpu(); }

  MemoryRegistrar* registrar() override { return &registrar_; }

 private:
  using Key = RailConnection::Key;
  using Route = std::vector<size_t>;  // Indices in `rails_`.

  std::shared_ptr<RemoteKey> Unpack(std::string_view key) override REQUIRES_ENGINE;
  void Start(std::vector<Get> gets, std::function<void()> done) override REQUIRES_ENGINE;

  const LinkPorts& ports_;
  RailRegistrar registrar_;
  std::vector<RailEnd> rails_;
  std::vector<std::vector<Route>> routes_;  // By our place, and then the peer's.
  // A key's bytes are all that it stands for, so none of these is ever stale.
  absl::flat_hash_map<std::string, std::shared_ptr<Key>> keys_;
};

}  // namespace tensorferry
