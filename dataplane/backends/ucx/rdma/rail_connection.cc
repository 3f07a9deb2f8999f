#include "dataplane/backends/ucx/rdma/rail_connection.h"

#include "dataplane/backends/ucx/log.h"

namespace tensorferry {
namespace {

// UCX would queue the rest at a third more instructions each, and our packets behind them.
constexpr size_t kMaxGetsInFlight = kSendQueueLength - 64;

}  // namespace

std::shared_ptr<ucp_rkey> RailConnection::Unpack(std::string_view key) {
  if (!usable()) return nullptr;
  ucp_rkey_h unpacked = nullptr;
  const UcxComplaints complaints;
  if (const ucs_status_t status = ucp_ep_rkey_unpack(endpoint(), key.data(), &unpacked);
      status != UCS_OK) {
    return Fail(UcxError("UCX cannot use the peer's key", status)), nullptr;
  }
  // It lies in the UCP worker's memory.
  return {unpacked, [worker = worker()](ucp_rkey_h unused) { ucp_rkey_destroy(unused); }};
}

void RailConnection::Read(Stripe stripe) {
  bytes_in_flight_ += stripe.size;
  waiting_.push_back(new Reading{std::move(stripe), *this});
  StartGets();
}

// Some get is in flight for as long as any waits, so a rail that has failed drops those too.
void RailConnection::StartGets() {
  if (std::exchange(starting_, true)) return;
  while (!waiting_.empty() && gets_in_flight_ < kMaxGetsInFlight) {
    Reading* stripe = waiting_.front();
    StartGetsOf(*stripe, std::min(stripe->gets.size(), kMaxGetsInFlight - gets_in_flight_));
    if (!stripe->gets.empty()) continue;
    waiting_.pop_front();
    if (--stripe->unfinished == 0) End(stripe);
  }
  starting_ = false;
}

void RailConnection::StartGetsOf(Reading& stripe, size_t count) {
  const std::span<const Get> gets = stripe.gets.first(count);
  stripe.gets = stripe.gets.subspan(count);
  // Before 1.19, UCX expects the memory's context to be current.
  Gpu* gpu = gets[0].region->gpu;
  const absl::StatusOr<GpuScope> current = gpu != nullptr ? gpu->MakeCurrent() : GpuScope();
  ucp_request_param_t param{};
  param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                       UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  param.cb.send = OnGetDone;
  param.user_data = &stripe;
  param.memory_type = gpu != nullptr ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  for (const Get& get : gets) {
    ucp_rkey_h key = static_cast<const Key*>(get.key)->by_rail[stripe.rail].get();
    if (key == nullptr) Fail(absl::DataLossError("a grant has no key for it"));
    if (!usable()) return;
    param.memh = static_cast<const RailRegion*>(get.region)->by_port[stripe.port]->handle;
    ucs_status_ptr_t request =
        ucp_get_nbx(endpoint(), get.to.data(), get.to.size(), get.address, key, &param);
    if (UCS_PTR_IS_PTR(request)) {
      ++stripe.unfinished;
      ++gets_in_flight_;
    } else if (request != nullptr) {
      Fail(UcxError("an RDMA read failed", UCS_PTR_STATUS(request)));
    }
  }
}

void RailConnection::OnGetDone(void* request, ucs_status_t status, void* stripe) {
  auto* own = static_cast<Reading*>(stripe);
  RailConnection& rail = own->connection;
  ucp_request_free(request);
  if (status != UCS_OK) rail.Fail(UcxError("an RDMA read failed", status));
  if (--own->unfinished == 0) rail.End(own);
  if (--rail.gets_in_flight_ == kMaxGetsInFlight / 2) rail.StartGets();
}

void RailConnection::End(Reading* stripe) {
  bytes_in_flight_ -= stripe->size;
  read_at_ = engine().polled_at();
  stalls_ = 0;
  engine().Retire(std::move(stripe->hold));  // UCX may still look at the keys and handles.
  delete stripe;
}

int RailConnection::CountStalls() { return reading() ? stalls_++ : 0; }

}  // namespace tensorferry
