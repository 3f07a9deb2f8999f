#include "dataplane/backends/ucx/rdma/rdma_connection.h"

namespace tensorferry {

struct RdmaConnection::PendingGet {
  RdmaConnection& connection;
  std::shared_ptr<MemoryRegion> region;
  std::function<void()> done;
  ucp_rkey_h key = nullptr;
};

void RdmaConnection::Get(const RemoteBytes& from, MutableBytes to,
                         std::shared_ptr<MemoryRegion> region, std::function<void()> done) {
  auto* read = new PendingGet{*this, std::move(region), std::move(done)};
  ++reads_;
  if (!usable()) return OnRead(nullptr, UCS_ERR_CANCELED, read);
  ucp_rkey_h key = nullptr;
  if (const ucs_status_t status = ucp_ep_rkey_unpack(endpoint(), from.key.data(), &key);
      status != UCS_OK) {
    return OnRead(nullptr, status, read);
  }
  read->key = key;
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                       UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  param.cb.send = OnRead;
  param.user_data = read;
  const auto& range = static_cast<const UcxMemoryRegion&>(*read->region);
  param.memh = range.handle;
  param.memory_type = range.memory_type();
  // Before 1.19, UCX expects the memory's context to be current.
  const absl::StatusOr<GpuScope> current =
      range.gpu != nullptr ? range.gpu->MakeCurrent() : GpuScope();
  ucs_status_ptr_t request =
      ucp_get_nbx(endpoint(), to.data(), to.size(), from.address, key, &param);
  if (!UCS_PTR_IS_PTR(request)) OnRead(nullptr, UCS_PTR_STATUS(request), read);
}

void RdmaConnection::OnRead(void* request, ucs_status_t status, void* read) {
  const std::shared_ptr<PendingGet> finished(static_cast<PendingGet*>(read),
                                             [](PendingGet* unused) {
                                               if (unused->key != nullptr)
                                                 ucp_rkey_destroy(unused->key);
                                               --unused->connection.reads_;
                                               delete unused;
                                             });
  if (request != nullptr) ucp_request_free(request);
  if (status != UCS_OK) finished->connection.Fail(UcxError("an RDMA read failed", status));
  finished->done();
  finished->connection.engine().Retire(finished);  // UCX may still look at the key and the handle.
}

}  // namespace tensorferry
