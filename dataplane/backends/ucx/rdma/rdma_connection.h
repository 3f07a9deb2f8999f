#pragma once

#include <memory>

#include "dataplane/backends/ucx/connection.h"
#include "dataplane/backends/ucx/rdma/registrar.h"
#include "dataplane/transport/remote_memory.h"

namespace tensorferry {

// A connection whose receiver can also read the sender's memory, with one-sided gets.
class RdmaConnection : public UcxConnection, private RemoteReader {
 public:
  RdmaConnection(std::shared_ptr<UcxWorker> worker, const ConnectionTuning& tuning,
                 std::shared_ptr<UcxRegistrar> registrar)
      : UcxConnection(std::move(worker), tuning), registrar_(std::move(registrar)) {}

  RemoteReader* fetcher() override { return this; }
  bool FinishClosing() override { return reads_ == 0 && UcxConnection::FinishClosing(); }

 private:
  struct Read;

  MemoryRegistrar& registrar() override { return *registrar_; }
  void Fetch(const RemoteBytes& from, MutableBytes to, std::shared_ptr<MemoryRegion> pinned,
             std::function<void()> done) override;
  static void OnRead(void* request, ucs_status_t status, void* read);

  const std::shared_ptr<UcxRegistrar> registrar_;
  int reads_ = 0;
};

}  // namespace tensorferry
