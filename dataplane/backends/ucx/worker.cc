#include "dataplane/backends/ucx/worker.h"

#include <cstring>
#include <functional>

#include "base/status.h"
#include "dataplane/backends/ucx/connection.h"
#include "dataplane/backends/ucx/log.h"
#include "dataplane/backends/ucx/sockets.h"

namespace tensorferry {

absl::StatusOr<std::shared_ptr<UcxWorker>> UcxWorker::Create(ProgressEngine& engine,
                                                             std::shared_ptr<UcxContext> context,
                                                             bool peers_report_room) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  if (peers_report_room) {
    params.field_mask |= UCP_WORKER_PARAM_FIELD_EVENTS;
    params.events = UCP_WAKEUP_RX;
  }
  ucp_worker_h handle = nullptr;
  const UcxComplaints complaints;
  if (ucs_status_t status = ucp_worker_create(context->get(), &params, &handle); status != UCS_OK) {
    return UcxError("UCX cannot create a worker", status);
  }
  auto worker = std::make_shared<UcxWorker>(engine, std::move(context), handle);
  FERRY_RETURN_IF_ERROR(worker->Prepare());
  return worker;
}

UcxWorker::UcxWorker(ProgressEngine& engine, std::shared_ptr<UcxContext> context,
                     ucp_worker_h handle)
    : engine_(engine), context_(std::move(context)), handle_(handle) {
  engine_.Add(this);
}

UcxWorker::~UcxWorker() {
  engine_.Remove(this);
  ucp_worker_destroy(handle_);
}

absl::Status UcxWorker::Prepare() {
  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = UcxConnection::kActiveMessageId;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.cb = OnActiveMessage;
  handler.arg = this;
  ucs_status_t status = ucp_worker_set_am_recv_handler(handle_, &handler);
  if (status == UCS_OK) status = ucp_worker_get_efd(handle_, &event_fd_);
  ucp_address_t* address = nullptr;
  size_t size = 0;
  if (status == UCS_OK) status = ucp_worker_get_address(handle_, &address, &size);
  if (status != UCS_OK) return UcxError("UCX cannot prepare a worker", status);
  address_.assign(reinterpret_cast<const char*>(address), size);
  ucp_worker_release_address(handle_, address);
  CloseWatchedInChildren(event_fd_);
  return absl::OkStatus();
}

ucs_status_t UcxWorker::OnActiveMessage(void* self, const void* header, size_t header_size,
                                        void* data, size_t size, const ucp_am_recv_param_t* param) {
  UcxConnection::Header decoded;
  const bool is_chunk = header_size == sizeof(decoded);
  const bool is_report = header_size == UcxConnection::kRoomReportSize;
  if ((!is_chunk && !is_report && header_size != UcxConnection::kPacketHeaderSize) ||
      (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) {
    return UCS_OK;
  }
  std::memcpy(static_cast<void*>(&decoded), header, header_size);
  const auto& connections = static_cast<UcxWorker*>(self)->connections_;
  const auto found = connections.find(decoded.token);
  if (found == connections.end()) return UCS_OK;
  UcxConnection& connection = *found->second;
  if (!is_report)
    connection.Deliver(decoded, is_chunk, {static_cast<const std::byte*>(data), size});
  connection.CountArrival();
  return UCS_OK;
}

void UcxWorker::CloseConnection(uint64_t token, std::shared_ptr<UcxConnection> connection) {
  connections_.erase(token);
  closing_.push_back(std::move(connection));
  engine_.KeepAwake();
}

void UcxWorker::ParkConnection(uint64_t token, std::shared_ptr<UcxConnection> connection) {
  connections_.erase(token);
  parked_.push_back(std::move(connection));
}

bool UcxWorker::Poll() {
  KeepUcxSeeingUnmapping();  // UCX registers its own buffers as it needs them.
  quiet_ = ucp_worker_progress(handle_) == 0;
  bool progressed = !quiet_;
  progressed |= std::erase_if(retrying_, std::mem_fn(&UcxConnection::Retry)) > 0;
  std::erase_if(closing_, [this](const std::shared_ptr<UcxConnection>& connection) REQUIRES_ENGINE {
    if (!connection->FinishClosing()) return false;
    engine_.Retire(connection);  // It may be all that keeps this worker alive.
    return true;
  });
  return progressed;
}

std::optional<int> UcxWorker::Arm() {
  if (closing_.empty() && ucp_worker_arm(handle_) == UCS_OK) return event_fd_;
  return std::nullopt;
}

}  // namespace tensorferry
