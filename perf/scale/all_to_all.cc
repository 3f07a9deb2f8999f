// Worker processes that all link to each other, and what those links then cost.

#include <sys/shm.h>

#include <numeric>

#include "absl/strings/str_format.h"

#include "perf/scale/scale.h"

namespace tensorferry::scale {
namespace {

constexpr double kMaxMibForALink = 4;
constexpr int64_t kWords = 1 << 18;  // 2 MiB: it fills every buffer of a link.
// A link gives its buffers back after a tenth of the heartbeat timeout without work.
constexpr Nanos kUntilIdle = std::chrono::seconds(2);

// The children's private memory, and all shared memory, whether touched or not.
double MemoryMib(const ProcessGroup& children) {
  shm_info segments{};
  shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&segments));
  const std::filesystem::space_info folder = std::filesystem::space("/dev/shm");
  double mib =
      static_cast<double>(segments.shm_tot * getpagesize() + folder.capacity - folder.free) /
      (1 << 20);
  for (const auto& child : children) mib += StatusMib(child->pid(), "RssAnon:");
  return mib;
}

}  // namespace

void ServeAllToAll(const std::string& master, int task, int workers, const std::string& transport) {
  const auto name = [](int index) { return absl::StrCat("all/", index); };
  const auto first_word = [](int64_t from, int64_t to) { return (from << 44) + (to << 24); };
  Worker worker = StartWorker(name(task), master, transport);
  Session session = Checked(worker.Join("all", {.wait_for = {{"all", workers}}}));
  std::vector<std::vector<int64_t>> out(workers, std::vector<int64_t>(kWords));
  std::vector<std::vector<int64_t>> in(workers, std::vector<int64_t>(kWords, -1));
  for (int peer = 0; peer < workers; ++peer) {
    std::iota(out[peer].begin(), out[peer].end(), first_word(task, peer));
  }

  ServeCommands([&](const std::string& command) {
    std::vector<Future<void>> sends;
    std::map<int, Future<Message>> receives;
    for (int peer = 0; peer < workers && command == "exchange"; ++peer) {
      if (peer == task) continue;
      sends.push_back(
          session.Send("x", TensorView(out[peer].data(), {kWords}), {.to = name(peer)}));
      receives[peer] =
          session.Recv("x", TensorView(in[peer].data(), {kWords}), {.source = name(peer)});
    }
    for (const Future<void>& sent : sends) Check(sent.Wait());
    for (const auto& [peer, received] : receives) {
      Check(received.Wait().status());
      for (int64_t i = 0; i < kWords; ++i) CheckBytes(in[peer][i] == first_word(peer, task) + i);
    }
    return receives.size();
  });
}

ResultRow MeasureAllToAll(int workers, const std::string& transport) {
  const Master master = StartMaster();
  ProcessGroup children;
  for (int task = 0; task < workers; ++task)
    children.push_back(StartChild("serve-all-to-all", master.address(), task, workers, transport));
  AskAll(children, "ready");
  const double before = MemoryMib(children);
  const Instant start = Now();
  const int messages = AskAll(children, "exchange");
  const double seconds = SecondsSince(start);
  std::this_thread::sleep_for(kUntilIdle);
  const double each = (MemoryMib(children) - before) / (messages / 2.0);
  absl::FPrintF(stderr,
                "%d processes over %s: %d messages of 2 MiB verified in %.2f s, linking included; "
                "an idle link takes %.2f MiB, both ends together (target: under %g)\n",
                workers, transport, messages, seconds, each, kMaxMibForALink);
  return {{"seconds", seconds}, {"link_mib", each}, {"targets_met", each < kMaxMibForALink}};
}

}  // namespace tensorferry::scale
