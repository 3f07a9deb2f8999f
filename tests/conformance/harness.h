// The conformance suite runs each test over every transport, between real processes.
//
// A test names its other processes first, with AddPeer, and then calls Start. A peer is this
// program run again: it repeats the test up to its own AddPeer, runs that body, and exits.
// Under test-cluster, the first peer is on the other host, the second on this one, and so on.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/tensorferry.h"
#include "tests/conformance/test_memory.h"
#include "tests/fabric/remote/test_process.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"
#include "tests/support/reserved_port.h"

namespace tensorferry {

// The test's own worker is a/0.
inline constexpr char kA[] = "/job:a/replica:0/task:0";
inline constexpr char kB[] = "/job:b/replica:0/task:0";
inline constexpr char kC[] = "/job:c/replica:0/task:0";

struct Mode {
  Transport transport;
  bool eager;
  const char* backend;
  bool is_default;  // Of its kind.
  bool encrypted = false;
};

void PrintTo(const Mode& mode, std::ostream* out);
std::vector<Mode> Modes();

class PeerProcess {
 public:
  PeerProcess(size_t index, std::string name) : index_(index), name_(std::move(name)) {}

  // Starts it, or starts it anew, and waits until it has joined.
  void Launch(const std::string& master);
  // These pair with Conformance::AwaitTest and SignalTest, outside the product.
  void Signal();
  void Await();

  void Freeze();
  void AwaitFrozen();
  void Resume();
  void Kill();
  // Lets it go, and checks that it passed.
  void Finish();

 private:
  const size_t index_;
  const std::string name_;
  // One for each launch, so that a killed peer's port goes on refusing while other tests run.
  std::vector<ReservedPort> ports_;
  std::unique_ptr<TestProcess> process_;
};

class Conformance : public testing::TestWithParam<Mode> {
 public:
  // Takes the arguments that make this process a peer.
  static void ReadArguments(int argc, char** argv);

 protected:
  Conformance();
  void TearDown() override;

  // The peer stays in the session after its body, until the test ends.
  PeerProcess& AddPeer(const std::string& name, const std::function<void()>& body);
  void Start(bool launch_peers = true);
  // Notices a frozen worker in 2 s rather than 5.
  void ShortenHeartbeats();

  // In a peer.
  static void SignalTest();
  static void AwaitTest();

  // In every process: its own.
  Worker& worker() { return worker_.value(); }
  TestSession& session() { return session_.value(); }
  Master& master() { return master_.value(); }

  // Blocking, with Pattern(size, seed) as the tensor.
  absl::Status SendPattern(const std::string& name, size_t size, uint64_t seed,
                           const SendOptions& options);
  void ExpectPattern(const std::string& name, size_t size, uint64_t seed,
                     const RecvOptions& options);
  // Returns once everything that the other end sent before its own Sync has been handled here.
  void Sync(const std::string& peer);

  // Change them before the first AddPeer.
  MasterOptions master_options_;
  WorkerOptions worker_options_;
  JoinOptions join_options_;

 private:
  void StartWorker(const std::string& name, const std::string& master);

  std::optional<ReservedPort> master_port_;
  std::optional<Master> master_;
  std::optional<Worker> worker_;
  std::optional<TestSession> session_;
  std::list<PeerProcess> peers_;
};

// Memory that freezes the process, once, when the byte at `trap_offset` is first touched. That
// stops a transfer part-way without a race. One to a process.
class TrappedMemory {
 public:
  TrappedMemory(size_t size, size_t trap_offset);
  ~TrappedMemory();
  TrappedMemory(const TrappedMemory&) = delete;
  TrappedMemory& operator=(const TrappedMemory&) = delete;

  uint8_t* data() const { return data_; }

 private:
  uint8_t* data_;
  size_t size_;
};

}  // namespace tensorferry
