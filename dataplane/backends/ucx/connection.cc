#include "dataplane/backends/ucx/connection.h"

#include <cstring>

#include "base/system.h"
#include "dataplane/backends/ucx/log.h"
#include "dataplane/backends/ucx/sockets.h"

namespace tensorferry {
namespace {

// Room in a segment for UCX's headers and ours.
constexpr size_t kHeaderRoom = 512;
constexpr int kMaxSocketSearches = 8;
constexpr int kMaxPollsBeforeClose = 64;

size_t PackedSizeOf(const ScatteredBytes& bytes) { return bytes.size; }
size_t PackedSizeOf(Bytes bytes) { return bytes.size(); }
void PackInto(MutableBytes to, const ScatteredBytes& bytes, size_t offset) {
  bytes.payload->Pack(bytes.offset + offset, to);
}
void PackInto(MutableBytes to, Bytes bytes, size_t offset) {
  std::memcpy(to.data(), &bytes[offset], to.size());
}

// UCX's name for a buffer that is one Source. It calls back to have it packed.
template <typename Source>
ucp_datatype_t PackedType() {
  static const ucp_datatype_t type = [] {
    ucp_generic_dt_ops_t calls{};
    calls.start_pack = [](void*, const void* bytes, size_t) { return const_cast<void*>(bytes); };
    calls.packed_size = [](void* bytes) { return PackedSizeOf(*static_cast<Source*>(bytes)); };
    calls.pack = [](void* state, size_t offset, void* to, size_t most) {
      const auto& bytes = *static_cast<Source*>(state);
      const size_t size = std::min(most, PackedSizeOf(bytes) - offset);
      PackInto({static_cast<std::byte*>(to), size}, bytes, offset);
      return size;
    };
    calls.finish = [](void*) {};
    ucp_datatype_t made = 0;
    if (ucp_dt_create_generic(&calls, nullptr, &made) != UCS_OK) throw std::bad_alloc();
    return made;
  }();
  return type;
}

}  // namespace

UcxConnection::UcxConnection(std::shared_ptr<UcxWorker> worker, const ConnectionTuning& tuning,
                             std::string peer)
    : worker_(std::move(worker)), tuning_(tuning), peer_(std::move(peer)), token_(RandomId()) {
  worker_->AddConnection(token_, this);
}

size_t UcxConnection::max_send_size() const { return tuning_.segment - kHeaderRoom; }

// The token, and then the UCP worker's address.
std::string UcxConnection::address() const {
  return std::string(reinterpret_cast<const char*>(&token_), sizeof(token_)) + worker_->address();
}

absl::Status UcxConnection::Connect(std::string_view peer_address) {
  if (peer_address.size() <= sizeof(token_))
    return absl::DataLossError("the peer's address is damaged");
  std::memcpy(&sending_.token, peer_address.data(), sizeof(token_));
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(&peer_address[sizeof(token_)]);
  // Without it a dead peer aborts this process or leaves a send pending for ever.
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {OnEndpointError, this};
  const UcxComplaints complaints;
  const ucs_status_t status = ucp_ep_create(worker_->get(), &params, &endpoint_);
  return status == UCS_OK ? absl::OkStatus() : UcxError("UCX cannot connect", status);
}

void UcxConnection::SendChunk(const ChunkHeader& header, Bytes data) {
  sending_.chunk = header;
  Send(sizeof(Header), data);
}

void UcxConnection::GatherChunk(const ChunkHeader& header, const ScatteredBytes& bytes) {
  sending_.chunk = header;
  Send(sizeof(Header), {}, bytes);
}

void UcxConnection::Send(size_t header_size, Bytes data, const ScatteredBytes& scattered) {
  if (!usable()) return;
  ++sending_.number;
  arrivals_since_send_ = 0;
  header_size_ = header_size;
  data_ = data;
  scattered_ = scattered;
  if (!PostAndFindSocket()) worker_->RetryLater(shared_from_this());
}

bool UcxConnection::PostAndFindSocket() {
  if (socket_ || !tuning_.over_tcp || received_ == 0 || socket_searches_ == kMaxSocketSearches) {
    return Post();
  }
  if (socket_searches_ == 0) CloseWatchedInChildren(worker_->event_fd());
  bool taken = false;
  socket_ = UcxTcpSocket::WrittenBy(worker_->event_fd(), [&]() REQUIRES_ENGINE { taken = Post(); });
  if (taken) ++socket_searches_;
  return taken;
}

bool UcxConnection::Post() {
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                       UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  if (tuning_.retries) param.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
  param.cb.send = OnSent;
  param.user_data = this;
  param.flags = UCP_AM_SEND_FLAG_EAGER;
  param.memory_type = UCS_MEMORY_TYPE_HOST;
  const bool gathered = scattered_.size > 0;
  const bool packed = gathered || data_.size() > tuning_.max_unpacked;
  const void* buffer = data_.data();
  if (packed) {
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param.datatype = gathered ? PackedType<ScatteredBytes>() : PackedType<Bytes>();
    buffer = gathered ? static_cast<const void*>(&scattered_) : &data_;
  }
  ucs_status_ptr_t request = ucp_am_send_nbx(endpoint_, kActiveMessageId, &sending_, header_size_,
                                             buffer, packed ? 1 : data_.size(), &param);
  const bool put_off = tuning_.retries && UCS_PTR_STATUS(request) == UCS_ERR_NO_RESOURCE;
  busy_ = put_off || UCS_PTR_IS_PTR(request);
  if (!busy_ && request != nullptr) Fail(UcxError("UCX cannot send", UCS_PTR_STATUS(request)));
  return !put_off;
}

bool UcxConnection::Retry() {
  if (usable() && !PostAndFindSocket()) return false;
  busy_ = false;
  listener_->OnSendDone();
  return true;
}

void UcxConnection::OnSent(void* request, ucs_status_t status, void* self) {
  auto& connection = *static_cast<UcxConnection*>(self);
  ucp_request_free(request);
  connection.busy_ = false;
  if (status != UCS_OK) connection.Fail(UcxError("UCX cannot send", status));
  if (connection.listener_ != nullptr) connection.listener_->OnSendDone();
}

void UcxConnection::Deliver(const Header& header, bool is_chunk, Bytes data) {
  if (header.number != ++received_) Fail(absl::DataLossError("UCX lost or reordered a packet"));
  if (failed_) return;
  is_chunk ? listener_->OnChunk(header.chunk, data) : listener_->OnPacket(data);
}

void UcxConnection::CountArrival() {
  if (tuning_.report_room_every == 0 || !usable()) return;
  // UCX frees a message's place only after its handler has returned.
  if (++arrivals_since_send_ == tuning_.report_room_every)
    engine().Defer([self = shared_from_this()]() REQUIRES_ENGINE { self->ReportRoom(); });
}

void UcxConnection::ReportRoom() {
  if (arrivals_since_send_ < tuning_.report_room_every) return;
  arrivals_since_send_ = 0;
  // A send that is waiting will wake the peer too.
  if (!usable() || endpoint_ == nullptr || busy_) return;
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = UCP_AM_SEND_FLAG_EAGER;
  ucs_status_ptr_t request = ucp_am_send_nbx(endpoint_, kActiveMessageId, &sending_.token,
                                             kRoomReportSize, nullptr, 0, &param);
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);  // UCX still sends it.
}

void UcxConnection::OnEndpointError(void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
  static_cast<UcxConnection*>(self)->Fail(
      UcxError("it died or gave up the link; UCX says", status));
}

void UcxConnection::Fail(const absl::Status& status) {
  if (!std::exchange(failed_, true) && !closed_) listener_->OnConnectionFailed(status);
}

void UcxConnection::Close(std::function<void()> released) {
  closed_ = true;
  if (endpoint_ != nullptr && received_ == 0 && !peer_.empty())
    worker_->NoteUnmatchedEndpoint(peer_);
  // The peer's wire-up request may still come. With this endpoint gone, UCX 1.13 would answer it
  // from a new one, and that aborts the peer. No caller's memory has been on this connection yet.
  if (endpoint_ != nullptr && received_ == 0 && !tuning_.retries &&
      LoadedUcxVersion() < UcxVersion{1, 14}) {
    worker_->ParkConnection(token_, shared_from_this());
    ProgressEngine& owner = engine();
    owner.Retire(std::move(listener_));
    owner.Retire(std::move(worker_));
    return released();
  }
  socket_ ? socket_->StopSending() : CloseEndpoint();
  worker_->CloseConnection(token_, shared_from_this());
  // UCX has no thread that serves our grants, so only our own requests use memory from here on.
  if (!busy_ && !reading()) return released();
  released_ = std::move(released);
}

void UcxConnection::CloseEndpoint() {
  if (endpoint_ == nullptr) return;
  // A graceful close would wait for the peer, which may be frozen.
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = UCP_EP_CLOSE_FLAG_FORCE;
  ucs_status_ptr_t request = ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &param);
  if (UCS_PTR_IS_PTR(request)) close_request_ = request;
}

bool UcxConnection::FinishClosing() {
  if (reading()) return false;
  if (endpoint_ != nullptr) {  // An unfinished send must first fail on the socket.
    if (!worker_->quiet() && ++polls_since_close_ < kMaxPollsBeforeClose) return false;
    CloseEndpoint();
  }
  if (close_request_ != nullptr) {
    if (ucp_request_check_status(close_request_) == UCS_INPROGRESS) return false;
    ucp_request_free(std::exchange(close_request_, nullptr));
  }
  if (busy_) return false;
  if (released_) engine().Defer(std::exchange(released_, nullptr));
  engine().Retire(std::move(listener_));
  return true;
}

}  // namespace tensorferry
