#include "perf/bench_peer.h"

#include <algorithm>
#include <sstream>
#include <vector>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "perf/gpu_twin.h"
#include "perf/process_usage.h"
#include "perf/stamped_buffer.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry {
namespace {

// A pass runs for at least `least_messages`, and then until its time is up.
struct Pass {
  const char* name;
  Coverage coverage;
  double seconds;
  uint64_t least_messages;
};

// Keeps the latest samples, so that a long run takes no more memory than a short one.
class Latencies {
 public:
  void Add(Nanos sample) { samples_[count_++ % samples_.size()] = sample; }
  void Clear() { count_ = 0; }
  uint64_t count() const { return count_; }

  double PercentileMicros(size_t percent) {
    const size_t kept = std::min<uint64_t>(count_, samples_.size());
    const auto nth = samples_.begin() + static_cast<ptrdiff_t>(kept * percent / 100);
    std::nth_element(samples_.begin(), nth, samples_.begin() + static_cast<ptrdiff_t>(kept));
    return std::chrono::duration<double, std::micro>(*nth).count();
  }

 private:
  std::vector<Nanos> samples_ = std::vector<Nanos>(1 << 20);
  uint64_t count_ = 0;
};

class BenchPeer {
 public:
  BenchPeer(const BenchCase& bench, bool is_source)
      : bench_(bench),
        is_source_(is_source),
        peer_(is_source ? kBenchDestination : kBenchSource),
        to_{.to = peer_},
        from_{.source = peer_} {}

  absl::Status Run(const std::stop_token& cancel, BenchResult& result) {
    const bool pingpong = bench_.op == "pingpong";
    const bool is_read_from = bench_.op == "read" && !is_source_;
    for (int i = 0; i < (pingpong || is_read_from ? 2 : bench_.window); ++i) {
      FERRY_ASSIGN_OR_RETURN(StampedBuffer buffer, StampedBuffer::Allocate(bench_.bytes));
      buffers_.push_back(std::move(buffer));
    }
    for (size_t i = 0; bench_.gpu >= 0 && i < buffers_.size(); ++i) {
      FERRY_ASSIGN_OR_RETURN(twins_.emplace_back(), GpuTwin::Of(buffers_[i], bench_.gpu));
    }
    const GpuOptions gpu{twins_.empty() ? std::vector<int>() : std::vector{bench_.gpu},
                         bench_.allow_staging};
    const double memory_before = StatusMib(getpid(), "VmRSS:");
    FERRY_ASSIGN_OR_RETURN(const Transport transport, ParseTransport(bench_.transport));
    FERRY_ASSIGN_OR_RETURN(Worker worker,
                           Worker::Start({.name = is_source_ ? kBenchSource : kBenchDestination,
                                          .master = bench_.master,
                                          .transport = transport,
                                          .timeout = absl::Seconds(bench_.timeout_seconds),
                                          .rdma = bench_.rdma,
                                          .gpu = gpu,
                                          .credentials = {},
                                          .cancel = cancel}));
    const std::stop_callback stop(cancel, [&] { worker.Stop(); });
    FERRY_ASSIGN_OR_RETURN(Session session, worker.Join("bench", {.wait_for = {{"bench", 2}}}));
    Path path;

    std::optional<Pool> pool;
    if (uses_pool() && is_source_) {
      FERRY_ASSIGN_OR_RETURN(remote_, session.Open("bench", peer_));
    } else if (uses_pool()) {
      FERRY_ASSIGN_OR_RETURN(pool, Expose(session));
    }
    const auto run = pingpong      ? (is_source_ ? &BenchPeer::Ping : &BenchPeer::Pong)
                     : is_source_  ? &BenchPeer::Stream
                     : uses_pool() ? &BenchPeer::Own
                                   : &BenchPeer::Drain;
    Nanos elapsed{};
    for (const Pass& pass : {Pass{"check", Coverage::kEveryByte, 0, buffers_.size()},
                             Pass{"warm-up", Coverage::kStamps, bench_.seconds / 10, 1},
                             Pass{"timed", Coverage::kStamps, bench_.seconds, 2}}) {
      // By the timed pass, it also says whether the buffers could be registered.
      FERRY_ASSIGN_OR_RETURN(path, session.PathTo(peer_));
      latencies_.Clear();
      const Instant start = Now();
      pass_end_ = After(absl::Seconds(pass.seconds), start);
      FERRY_RETURN_IF_ERROR((this->*run)(session, pass));
      elapsed = Now() - start;
      if (is_source_) FERRY_RETURN_IF_ERROR(session.End(pass.name, to_).Wait());
    }

    result.verified = verified_;
    result.transport = NameOf(path.transport);
    result.fallback_reason = path.fallback_reason;
    result.gpu_path = NameOf(path.gpu);
    if (!twins_.empty() && !path.gpu_fallback_reason.empty()) {
      absl::StrAppend(&result.fallback_reason, path.fallback_reason.empty() ? "" : "; ",
                      "GPU memory: ", path.gpu_fallback_reason);
    }
    result.messages_per_s = static_cast<double>(latencies_.count() * (pingpong ? 2 : 1)) /
                            std::chrono::duration<double>(elapsed).count();
    result.p50_us = latencies_.PercentileMicros(50);
    result.p99_us = latencies_.PercentileMicros(99);
    result.extra_memory_mib = StatusMib(getpid(), "VmHWM:") - memory_before;
    return absl::OkStatus();
  }

 private:
  TensorView View(size_t slot) const {
    return twins_.empty() ? buffers_[slot].view() : twins_[slot].view();
  }

  absl::Status Write(size_t slot, uint64_t number, const Pass& pass) {
    buffers_[slot].Write(number, pass.coverage);
    return twins_.empty() ? absl::OkStatus() : twins_[slot].Upload(pass.coverage);
  }

  absl::Status Verify(size_t slot, uint64_t number, const Pass& pass) {
    if (!twins_.empty()) FERRY_RETURN_IF_ERROR(twins_[slot].Download(pass.coverage));
    verified_ &= buffers_[slot].Holds(number, pass.coverage);
    return absl::OkStatus();
  }

  bool Continues(const Pass& pass, uint64_t sent, Instant now) const {
    return sent < pass.least_messages || now < pass_end_;
  }

  bool uses_pool() const { return bench_.op == "read" || bench_.op == "write"; }

  // A buffer is a layer of one block.
  std::pair<std::string, TensorView> Layer(size_t layer, size_t slot) const {
    TensorView view = View(slot);
    view.shape.insert(view.shape.begin(), 1);
    return {absl::StrCat(layer), view};
  }

  absl::StatusOr<Pool> Expose(Session& session) {
    TensorGroup layers;
    for (size_t slot = 0; slot < buffers_.size(); ++slot) {
      FERRY_RETURN_IF_ERROR(
          Write(slot, bench_.op == "read" ? slot : 0, {"", Coverage::kEveryByte, 0, 0}));
      layers.push_back(Layer(slot, slot));
    }
    return session.Expose("bench", layers, {.writable = true});
  }

  absl::StatusOr<Future<void>> Begin(Session& session, size_t slot, const Pass& pass) {
    const Blocks one_block{.index = std::vector<int64_t>{0}};
    // Each buffer reads the owner's two in turn, so that its stamps change.
    if (bench_.op == "read") return remote_->Read(one_block, {Layer(turns_[slot] ^= 1, slot)});
    FERRY_RETURN_IF_ERROR(Write(slot, ++number_, pass));
    if (!remote_) return session.Send(pass.name, View(slot), to_);
    return remote_->Write(one_block, {Layer(slot, slot)},
                          {.notice = pass.name, .meta = absl::StrCat(slot, " ", number_)});
  }

  absl::Status Conclude(Session& session, size_t slot, const Pass& pass) {
    if (bench_.op == "read") return Verify(slot, turns_[slot], pass);
    return session.Recv("checked", {.source = peer_, .step = static_cast<int64_t>(slot)})
        .Wait()
        .status();
  }

  // Checks each write before its block is written again.
  absl::Status Own(Session& session, const Pass& pass) {
    std::vector<Future<void>> answers(buffers_.size());
    while (true) {
      const absl::StatusOr<Message> notice = session.Recv(pass.name, from_).Wait();
      if (!notice.ok()) return IsEndOfStream(notice.status()) ? absl::OkStatus() : notice.status();
      int64_t slot = 0;
      uint64_t number = 0;
      std::istringstream(notice->meta) >> slot >> number;
      FERRY_RETURN_IF_ERROR(Verify(slot, number, pass));
      if (!answers[slot].done()) FERRY_RETURN_IF_ERROR(answers[slot].Wait());
      answers[slot] = session.Send("checked", TensorGroup(), {.to = peer_, .step = slot});
    }
  }

  absl::Status Stream(Session& session, const Pass& pass) {
    const size_t window = buffers_.size();
    std::vector<Future<void>> sends(window);
    std::vector<Instant> started(window);
    Instant now = Now();
    for (uint64_t sent = 0, done = 0; done < sent || Continues(pass, sent, now); now = Now()) {
      if (sent - done < window && Continues(pass, sent, now)) {
        const size_t slot = sent++ % window;
        started[slot] = now;
        FERRY_ASSIGN_OR_RETURN(sends[slot], Begin(session, slot, pass));
      } else {
        const size_t slot = done++ % window;
        FERRY_RETURN_IF_ERROR(sends[slot].Wait());
        latencies_.Add(Now() - started[slot]);
        if (remote_) FERRY_RETURN_IF_ERROR(Conclude(session, slot, pass));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Drain(Session& session, const Pass& pass) {
    std::vector<Future<Message>> receives;
    receives.reserve(buffers_.size());
    for (size_t slot = 0; slot < buffers_.size(); ++slot)
      receives.push_back(session.Recv(pass.name, View(slot), from_));
    for (size_t slot = 0;; slot = (slot + 1) % buffers_.size()) {
      const absl::Status status = receives[slot].Wait().status();
      if (!status.ok()) return IsEndOfStream(status) ? absl::OkStatus() : status;
      FERRY_RETURN_IF_ERROR(Verify(slot, ++number_, pass));
      receives[slot] = session.Recv(pass.name, View(slot), from_);
    }
  }

  absl::Status Ping(Session& session, const Pass& pass) {
    Instant now = Now();
    for (uint64_t sent = 0; Continues(pass, sent, now); ++sent) {
      FERRY_RETURN_IF_ERROR(Write(0, ++number_, pass));
      FERRY_RETURN_IF_ERROR(session.Send(pass.name, View(0), to_).Wait());
      FERRY_RETURN_IF_ERROR(session.Recv(pass.name, View(1), from_).Wait().status());
      FERRY_RETURN_IF_ERROR(Verify(1, number_, pass));
      const Instant before = std::exchange(now, Now());
      latencies_.Add((now - before) / 2);
    }
    return absl::OkStatus();
  }

  absl::Status Pong(Session& session, const Pass& pass) {
    while (true) {
      const absl::Status status = session.Recv(pass.name, View(0), from_).Wait().status();
      if (!status.ok()) return IsEndOfStream(status) ? absl::OkStatus() : status;
      FERRY_RETURN_IF_ERROR(session.Send(pass.name, View(0), to_).Wait());
    }
  }

  const BenchCase& bench_;
  const bool is_source_;
  const std::string peer_;
  const SendOptions to_;
  const RecvOptions from_;

  std::vector<StampedBuffer> buffers_;
  std::vector<GpuTwin> twins_;  // Empty for host memory.
  std::optional<RemotePool> remote_;
  std::vector<size_t> turns_ = std::vector<size_t>(bench_.window);
  Latencies latencies_;
  Instant pass_end_;
  uint64_t number_ = 0;
  bool verified_ = true;
};

}  // namespace

BenchResult RunBenchPeer(const BenchCase& bench, bool is_source, const std::stop_token& cancel) {
  BenchResult result;
  result.error = Printable(Std(BenchPeer(bench, is_source).Run(cancel, result).message()));
  return result;
}

}  // namespace tensorferry
