#include "perf/bench/agent/flow_endpoint.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "base/clock.h"
#include "base/text.h"
#include "devices/blocking_ops.h"
#include "devices/device_manager.h"

namespace tensorferry::bench {
namespace {

size_t SlotCount(const Flow& flow, bool is_caller) {
  const bool is_read_from = flow.work == Workload::kRead && !is_caller;
  return flow.work == Workload::kPingPong || is_read_from ? 2 : flow.window;
}

// Half of a cache's blocks move at a time.
uint64_t SlotSize(const Flow& flow) {
  return flow.work == Workload::kKv ? 2 * flow.bytes : flow.bytes;
}

}  // namespace

FlowBuffers::FlowBuffers(size_t count, uint64_t size, uint64_t block_size, int gpu) {
  for (size_t i = 0; i < count; ++i)
    host_.push_back(Checked(StampedBuffer::Allocate(size, block_size)));
  if (gpu < 0) return;
  const DeviceManager devices = Checked(OpenDevices({}, {.devices = {{gpu}}}));
  gpu_ = devices.gpus()[0];
  for (size_t i = 0; i < count; ++i) mirrors_.push_back(Checked(gpu_->memory()->Allocate(size)));
}

void FlowBuffers::Copy(size_t slot, Coverage coverage, bool to_gpu) const {
  for (TensorView& part : host_[slot].PartsFor(coverage)) {
    const StridedBytes on_host = Checked(StridedBytes::From(part, Access::kWrite));
    part.data = static_cast<std::byte*>(mirrors_[slot].get()) +
                (on_host.base() - static_cast<std::byte*>(host_[slot].view().data));
    const StridedBytes on_gpu = Checked(StridedBytes::From(part, Access::kWrite));
    for (uint64_t at = 0; at < on_gpu.size(); at += Gpu::kStageSize) {
      const uint64_t length = std::min<uint64_t>(Gpu::kStageSize, on_gpu.size() - at);
      const GpuBuffer stage = Checked(gpu_->AllocateStaging(length, Gpu::Place::kPinnedHost));
      if (to_gpu) on_host.Pack(at, stage.bytes);
      const Layout piece(on_gpu, {at, length});
      const auto copy = to_gpu ? gpu_->CopyIn({Layout(stage.bytes), piece})
                               : gpu_->CopyOut({piece, Layout(stage.bytes)});
      Check(AwaitGpu(*copy, {}).status());
      if (!to_gpu) on_host.Unpack(at, stage.bytes);
    }
  }
}

uint64_t BufferBytes(const Flow& flow, bool is_caller) {
  uint64_t bytes = 0;
  const bool overflows = flow.bytes > UINT64_MAX / 2 ||
                         __builtin_mul_overflow(SlotCount(flow, is_caller), SlotSize(flow), &bytes);
  return overflows ? UINT64_MAX : bytes;
}

FlowEndpoint::FlowEndpoint(const Flow& flow, const Assignment& assignment, int gpu)
    : flow_(flow),
      is_caller_(flow.caller() == assignment.agent),
      peer_(TrialWorkerName(assignment.trial, is_caller_ ? flow.responder() : flow.caller())),
      to_{.to = peer_},
      from_{.source = peer_},
      name_(absl::StrCat(flow.is_background ? "load" : "flow", flow.source, "-", flow.destination)),
      buffers_(SlotCount(flow, is_caller_), SlotSize(flow), flow.block_size, gpu) {}

void FlowEndpoint::Attach(Session& session) {
  session_ = &session;
  Expose();
}

Coroutine FlowEndpoint::Run(const Pass& pass) {
  coverage_ = pass.coverage;
  key_ = absl::StrCat(name_, ".", pass.number);
  is_timed_ = pass.is_timed;
  min_transfers_ = coverage_ == Coverage::kEveryByte ? buffers_.size() : 1;
  messages_in_pass_ = 0;
  start_ = Now();
  end_ = After(absl::Seconds(pass.seconds), start_);
  return is_caller_ ? Call() : Respond();
}

void FlowEndpoint::RecordLatency(Nanos latency, int messages) {
  messages_in_pass_ += messages;
  if (is_timed_) latencies_.Add(latency / messages);
}

Future<void> FlowEndpoint::EndPass() {
  if (is_timed_) {
    result_.seconds.push_back(SecondsSince(start_));
    result_.messages_per_s.push_back(messages_in_pass_ / result_.seconds.back());
    result_.messages += messages_in_pass_;
  }
  return session_->End(key_, to_);
}

std::optional<Message> FlowEndpoint::WaitForMessage(const Future<Message>& receive) {
  absl::StatusOr<Message> message = receive.Wait();
  if (!message.ok() && IsEndOfStream(message.status())) return std::nullopt;
  return Checked(std::move(message));
}

EndpointResult FlowEndpoint::Result() const {
  EndpointResult result = result_;
  // After transfers, the path also says whether the buffers could be registered.
  const Path path = Checked(session_->PathTo(peer_));
  result.transport = NameOf(path.transport);
  result.interface = path.interface;
  result.encrypted = path.encrypted;
  result.fallback_reason = path.fallback_reason;
  result.gpu_path = NameOf(path.gpu);
  if (path.gpu != GpuPath::kNone && !path.gpu_fallback_reason.empty())
    AppendRemark(result.fallback_reason, "GPU memory: " + path.gpu_fallback_reason);
  result.p50_us = latencies_.QuantileMicros(0.5);
  result.p99_us = latencies_.QuantileMicros(0.99);
  result.p999_us = latencies_.QuantileMicros(0.999);
  return result;
}

}  // namespace tensorferry::bench
