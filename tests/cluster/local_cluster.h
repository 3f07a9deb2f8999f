#pragma once

#include "tensorferry/tensorferry.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"
#include "tests/support/reserved_port.h"

namespace tensorferry {

inline constexpr char kA0[] = "/job:a/replica:0/task:0";
inline constexpr char kA1[] = "/job:a/replica:0/task:1";
inline constexpr char kB0[] = "/job:b/replica:0/task:0";

// A master and its workers in this process, over real gRPC and UCX.
class LocalCluster : public testing::Test {
 protected:
  void RestartMaster(MasterOptions options = {}) {
    options.listen = master_.address();
    master_.Stop();
    master_ = Must(Master::Start(options));
  }

  absl::StatusOr<Worker> TryWorker(const std::string& name, WorkerOptions options = {}) const {
    options.name = name;
    if (options.master.empty()) options.master = master_.address();
    options.timeout = std::min(options.timeout, kLongWait);
    return Worker::Start(options);
  }
  Worker StartWorker(const std::string& name, const WorkerOptions& options = {}) const {
    return Must(TryWorker(name, options));
  }
  // The workers a/0 and b/0, each with its hold on the session "s".
  struct TwoWorkers {
    Worker a, b;
    Session from = Must(a.Join("s"));
    Session to = Must(b.Join("s"));
  };
  TwoWorkers StartPair(const WorkerOptions& a = {}, const WorkerOptions& b = {}) const {
    return {StartWorker("a/0", a), StartWorker("b/0", b)};
  }
  Client Connect() const { return Must(Client::Connect({master_.address(), kLongWait})); }

  // Sends from one session to the other, and checks what came.
  static void ExpectTransfer(Session& from, const std::string& to_name, Session& to, size_t size) {
    const Data data = Pattern(size, size);
    const Future<void> sent = from.Send("x", View(data), {.to = to_name});
    ASSERT_OK_AND_ASSIGN(const Message message, to.Recv("x", {.source = kAny}).Wait());
    EXPECT_TRUE(BytesOf(message.tensor) == data);
    EXPECT_OK(sent.Wait());
  }

  const ReservedPort master_port_;
  Master master_ = Must(Master::Start({.listen = master_port_.address()}));
};

class ThreeWorkers : public LocalCluster {
 protected:
  Worker a0_ = StartWorker("a/0");
  Worker a1_ = StartWorker("a/1");
  Worker b0_ = StartWorker("b/0");
  Client client_ = Connect();
};

}  // namespace tensorferry
