#include "graph/executor/registered_step.h"

#include <algorithm>

#include "absl/strings/str_join.h"

#include "graph/executor/step.h"
#include "graph/executor/step_abort.h"
#include "runtime/rendezvous/rendezvous.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

absl::Status CheckFeed(const v1::StepPlan::Feed& feed, const TensorView& value) {
  const auto& shape = feed.shape().value();
  const auto agrees = [](int64_t wanted, int64_t given) { return wanted < 0 || wanted == given; };
  if ((feed.dtype().empty() || feed.dtype() == NameOf(value.dtype)) &&
      (!feed.has_shape() ||
       std::equal(shape.begin(), shape.end(), value.shape.begin(), value.shape.end(), agrees))) {
    return absl::OkStatus();
  }
  return Invalid("it is ", DescribeTensor(value.dtype, value.shape), " where the graph has ",
                 feed.dtype(), feed.has_shape() ? "[" + absl::StrJoin(shape, ",") + "]" : "");
}

bool Overlap(std::span<const TensorView> feeds, std::span<const TensorView> destinations) {
  const auto extent_of = [](const TensorView& view) {
    return StridedBytes::From(view, Access::kRead).value_or(StridedBytes()).Extent();
  };
  std::vector<MutableBytes> written(destinations.size());
  std::transform(destinations.begin(), destinations.end(), written.begin(), extent_of);
  return !written.empty() && std::any_of(feeds.begin(), feeds.end(), [&](const TensorView& feed) {
    const MutableBytes read = extent_of(feed);
    return std::any_of(written.begin(), written.end(), [&](MutableBytes each) {
      return each.data() < read.data() + read.size() && read.data() < each.data() + each.size();
    });
  });
}

// Two fetches may share a destination only if they name the same tensor.
absl::Status CheckOverlap(const v1::StepPlan& plan, std::span<const int> fetches,
                          const StepTransfers& transfers) {
  if (fetches.size() < 2) return absl::OkStatus();
  std::vector<Destination> out;
  out.reserve(fetches.size());
  for (size_t i = 0; i < fetches.size(); ++i) {
    out.push_back(
        {plan.fetches(fetches[i]).tensor(), &transfers.receives[i].first->lone_destination()});
  }
  FERRY_ASSIGN_OR_RETURN(const std::vector<Tie> ties, CheckDestinations(out));
  for (const auto& [first, other] : ties) {
    if (out[first].name != out[other].name) return OverlapError(out[first].name, out[other].name);
  }
  return absl::OkStatus();
}

}  // namespace

RegisteredStep::RegisteredStep(Caller caller, v1::StepPlan plan, size_t max_in_flight)
    : caller_(std::move(caller)), plan_(std::move(plan)), max_in_flight_(max_in_flight) {}

std::vector<std::shared_ptr<PeerCall>> RegisteredStep::MakeRegistrations(
    const std::string& caller_name) const {
  v1::PeerRequest request;
  v1::RegisterPart& registration = *request.mutable_register_part();
  registration.set_id(id_);
  registration.set_caller(caller_name);
  registration.set_session_version(plan_.session_version());
  std::vector<std::shared_ptr<PeerCall>> calls;
  for (const v1::Part& part : plan_.parts()) {
    *registration.mutable_part() = part;
    calls.push_back(std::make_shared<PeerCall>(caller_.engine, request.SerializeAsString(),
                                               "register a part with"));
  }
  return calls;
}

absl::StatusOr<StepTransfers> RegisteredStep::Prepare(int64_t step, std::span<const int> feeds,
                                                      std::span<const TensorView> values,
                                                      std::span<const int> fetches,
                                                      const StepOptions& options) const {
  if (values.size() != feeds.size()) {
    return Invalid("it has ", feeds.size(), " feeds, but was given ", values.size(), " tensors");
  }
  StepTransfers transfers{{}, {}, options.device, options.out.empty()};
  if (!transfers.allocates && options.out.size() != fetches.size()) {
    return Invalid("it has ", fetches.size(), " fetches, but `out` has ", options.out.size(),
                   " tensors");
  }
  if (!options.device.empty()) {
    FERRY_ASSIGN_OR_RETURN(const DeviceName device, DeviceName::Parse(options.device));
    FERRY_ASSIGN_OR_RETURN(const std::optional<DeviceId> id, device.device());
    if (id) FERRY_RETURN_IF_ERROR(caller_.devices.Find(*id).status());
  }
  Locator locator(caller_.devices);
  for (size_t i = 0; i < feeds.size(); ++i) {
    const absl::Status status = AddFeed(step, feeds[i], values[i], locator, transfers);
    if (!status.ok())
      return WithContext("the feed " + Quoted(plan_.feeds(feeds[i]).tensor()), status);
  }
  for (size_t i = 0; i < fetches.size(); ++i) {
    const v1::StepPlan::Fetch& fetch = plan_.fetches(fetches[i]);
    auto receive = std::make_shared<ReceiveOperation>(caller_.engine, Key{fetch.edge().key(), step},
                                                      caller_.allocation_limit);
    const absl::Status status =
        transfers.allocates ? absl::OkStatus() : receive->SetDestination(options.out[i], locator);
    if (!status.ok()) return WithContext("the destination of " + Quoted(fetch.tensor()), status);
    transfers.receives.emplace_back(std::move(receive), &fetch.edge());
  }
  if (!transfers.allocates) FERRY_RETURN_IF_ERROR(CheckOverlap(plan_, fetches, transfers));
  transfers.in_place = Overlap(values, options.out);
  FERRY_ASSIGN_OR_RETURN(const GpuEvents earlier_work, locator.RecordEvents(options.stream));
  for (const auto& [send, edge] : transfers.sends) send->payload.earlier_work = earlier_work;
  for (const auto& [receive, edge] : transfers.receives) {
    if (!transfers.allocates) receive->WaitFor(earlier_work);
  }
  return transfers;
}

absl::Status RegisteredStep::AddFeed(int64_t step, int feed, const TensorView& value,
                                     Locator& locator, StepTransfers& transfers) const {
  FERRY_RETURN_IF_ERROR(CheckFeed(plan_.feeds(feed), value));
  for (const v1::Edge& edge : plan_.feeds(feed).edges()) {
    auto send = std::make_shared<SendOperation>(caller_.engine, Key{edge.key(), step}, "");
    FERRY_RETURN_IF_ERROR(send->SetTensors(value, locator));
    transfers.sends.emplace_back(std::move(send), &edge);
  }
  return absl::OkStatus();
}

bool RegisteredStep::IsCurrent() const {
  Rendezvous* rendezvous = caller_.port->rendezvous();
  if (rendezvous == nullptr) return false;
  return std::all_of(plan_.parts().begin(), plan_.parts().end(), [&](auto& part) REQUIRES_ENGINE {
    return rendezvous->HasMember(part.worker(), part.member_id());
  });
}

void RegisteredStep::Admit(Step& step) {
  if (in_flight_ == max_in_flight_) return waiting_.push_back(&step);
  ++in_flight_;
  step.Launch();
}

void RegisteredStep::OnEnded(Step& step, bool launched) {
  if (!launched) {
    waiting_.erase(std::find(waiting_.begin(), waiting_.end(), &step));
  } else if (waiting_.empty()) {
    --in_flight_;
    ReleaseIfIdle();
  } else {
    Step* next = waiting_.front();
    waiting_.pop_front();
    next->Launch();
  }
}

void RegisteredStep::Release() {
  if (!std::exchange(released_, true)) ReleaseIfIdle();
}

void RegisteredStep::ReleaseIfIdle() {
  if (!released_ || in_flight_ > 0) return;
  v1::PeerRequest request;
  request.set_release_part(id_);
  for (const v1::Part& part : plan_.parts()) {
    SendOneWay(caller_.engine, *caller_.port, part.worker(), request);
  }
}

}  // namespace tensorferry
