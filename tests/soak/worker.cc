#include <list>

#include <nlohmann/json.hpp>

#include "perf/common/line_socket.h"
#include "tests/soak/soak.h"
#include "tests/soak/traffic.h"

namespace tensorferry::soak {
namespace {

using namespace std::chrono_literals;

// Eager, one chunk or two, and many.
std::vector<size_t> Sizes() {
  if (IsEmulated()) return {100, 40'000, 300'000};
  return {100, 70'000, TensorsAreOnGpu() ? size_t{1'200'000} : kLarge};
}

struct PeerState {
  int index = 0;
  std::list<ReceiveFlow> in;
  std::list<SendFlow> out;
  // A receive that no send matches, so it ends when the peer is reported lost.
  Future<Message> loss_watch;
  std::optional<Instant> lost_at;
  std::string loss;
};

// A worker process's main loop: it keeps every flow going, and executes the driver's commands.
class SoakWorker {
 public:
  SoakWorker(int index, const std::string& master, Transport transport, uint64_t seed)
      : random_(seed),
        worker_(Must(Worker::Start({.name = NameOfWorker(index),
                                    .master = master,
                                    .transport = transport,
                                    .timeout = kLongWait,
                                    .shutdown = {.drain_timeout = absl::Milliseconds(50)}}))) {
    for (int other = 0; other < kWorkers; ++other) {
      if (other == index) continue;
      PeerState& peer = peers_.emplace_back();
      peer.index = other;
      for (size_t size : Sizes()) {
        flows_.push_back(&peer.in.emplace_back(NameOfWorker(other), size));
        flows_.push_back(&peer.out.emplace_back(NameOfWorker(other), size, worker_));
      }
    }
  }

  void Run() {
    while (!worker_.AwaitStop(absl::ZeroDuration())) {
      if (session_ && session_->Members().empty()) Leave();
      session_ ? Step() : Join();
      if (!AwaitInput(STDIN_FILENO, Now() + 1ms)) continue;
      const std::optional<std::string> command = ReceiveLine(STDIN_FILENO);
      if (!command) break;
      Execute(*command);
      SendLine(STDIN_FILENO, Report().dump());
    }
    Leave();
    CheckReturnedBuffers();
  }

 private:
  void Join() {
    absl::StatusOr<Session> session = worker_.Join("soak", {.timeout = absl::Seconds(5)});
    join_status_ = session.status();
    if (!session.ok()) return;
    session_.emplace(*std::move(session));
    for (Flow* flow : flows_) flow->Restart();
  }

  void Leave() {
    if (session_) session_->Leave();
    for (Flow* flow : flows_) flow->Finish();
    for (PeerState& peer : peers_) peer.lost_at = peer.lost_at.value_or(Now());
    session_.reset();
  }

  void Step() {
    int64_t failures = 0;
    for (Flow* flow : flows_) {
      flow->Step(*session_, random_);
      failures += flow->failures();
    }
    // On a GPU, each failure leaves a buffer to be checked.
    if (failures >= next_check_ && TensorsAreOnGpu()) {
      next_check_ = failures + 64;
      CheckReturnedBuffers();
    }
    for (PeerState& peer : peers_) {
      if (!peer.loss_watch.done()) continue;
      if (!peer.lost_at) peer.loss = peer.loss_watch.Wait().status().ToString();
      peer.lost_at = peer.lost_at.value_or(Now());
      peer.loss_watch = session_->Session::Recv(
          "never", {.source = NameOfWorker(peer.index), .timeout = absl::InfiniteDuration()});
    }
  }

  void Execute(const std::string& command) {
    if (command == "cancel") {
      for (Flow* flow : flows_) flow->Cancel();
    } else if (command == "rejoin") {
      Leave();
    } else if (command == "shutdown") {
      worker_.Shutdown();
    } else if (command == "check") {
      CheckReturnedBuffers();
      for (PeerState& peer : peers_) peer.lost_at.reset();
    }
  }

  void CheckReturnedBuffers() const {
    for (const Flow* flow : flows_) flow->CheckReturnedBuffers();
    CheckMemoryAfterTest();
    if (testing::Test::HasFailure()) throw std::runtime_error("GPU memory was written late");
  }

  nlohmann::json Report() const {
    nlohmann::json report;
    for (const PeerState& peer : peers_) {
      nlohmann::json& row = report[std::to_string(peer.index)];
      for (const ReceiveFlow& flow : peer.in) row["received"].push_back(flow.successes());
      if (peer.lost_at) row["lost_at"] = peer.lost_at->time_since_epoch().count();
      row["loss"] = peer.loss;
      row["own_join"] = join_status_.ToString();
    }
    return report;
  }

  std::mt19937_64 random_;
  Worker worker_;
  std::optional<TestSession> session_;
  absl::Status join_status_;
  std::list<PeerState> peers_;
  std::vector<Flow*> flows_;
  int64_t next_check_ = 0;
};

}  // namespace

int RunWorker(int index, const std::string& master, Transport transport, uint64_t seed) {
  SoakWorker(index, master, transport, seed).Run();
  return 0;
}

}  // namespace tensorferry::soak
