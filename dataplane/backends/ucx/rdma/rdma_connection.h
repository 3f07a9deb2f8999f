#pragma once

#include <memory>

#include "dataplane/backends/ucx/connection.h"
#include "dataplane/backends/ucx/rdma/registrar.h"
#include "dataplane/transfer/one_sided_reader.h"

namespace tensorferry {

// A connection whose receiver can also read the sender's memory, with one-sided gets.
class RdmaConnection : public UcxConnection, private OneSidedReader {
 public:
  RdmaConnection(std::shared_ptr<UcxWorker> worker, const ConnectionTuning& tuning,
                 std::shared_ptr<UcxRegistrar> registrar)
      : UcxConnection(std::move(worker), tuning), registrar_(std::move(registrar)) {}

  RemoteReader* reader() override { return this; }

 private:
  struct PendingGet;

  bool reading() const override { return reads_ > 0; }
  MemoryRegistrar* registrar() override { return registrar_.get(); }
  void Get(const RemoteBytes& from, MutableBytes to, std::shared_ptr<MemoryRegion> region,
           std::function<void()> done) override REQUIRES_ENGINE;
  static void OnRead(void* request, ucs_status_t status, void* read) REQUIRES_ENGINE;

  const std::shared_ptr<UcxRegistrar> registrar_;
  int reads_ = 0;
};

}  // namespace tensorferry
