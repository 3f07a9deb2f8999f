// Many small things between two workers of one process: how their cost grows, and what each costs.

#include <numeric>

#include "perf/scenarios/scenarios.h"

namespace tensorferry::scenarios {
namespace {

struct LocalPair {
  explicit LocalPair(const std::string& transport, const AdjustOptions& adjust = {})
      : sender("sender/0", master.address(), transport, adjust),
        receiver("receiver/0", master.address(), transport, adjust) {
    Checked(sender.session.PathTo("receiver/0"));
  }

  const Master master = StartMaster();
  Member sender;
  Member receiver;
  const SendOptions to{.to = "receiver/0"};
  const RecvOptions from{.source = "sender/0"};
};

struct Numbers {
  explicit Numbers(int count) : sent(count), received(count, -1) {
    std::iota(sent.begin(), sent.end(), 0);
  }
  void Verify() const { CheckBytes(sent == received); }

  std::vector<int64_t> sent;
  std::vector<int64_t> received;
};

struct Transfers {
  void Await() {
    for (const Future<Message>& receive : receives) Check(receive.Wait().status());
    for (const Future<void>& send : sends) Check(send.Wait());
    receives.clear();
    sends.clear();
  }

  std::vector<Future<Message>> receives;
  std::vector<Future<void>> sends;
};

TensorView One(int64_t& number) { return {&number, {}}; }

// As one message, and then as a publication.
void MoveTensors(LocalPair& pair, Numbers& numbers) {
  TensorGroup in;
  TensorGroup out;
  for (size_t i = 0; i < numbers.sent.size(); ++i) {
    in.emplace_back(absl::StrCat("layers.", i, ".weight"), One(numbers.sent[i]));
    out.emplace_back(in.back().first, One(numbers.received[i]));
  }
  std::ranges::reverse(out);
  const Future<void> sent = pair.sender.session.Send("all", in, pair.to);
  Check(pair.receiver.session.Recv("all", out, pair.from).Wait().status());
  Check(sent.Wait());
  numbers.Verify();
  std::ranges::fill(numbers.received, -1);
  const Publication offer =
      Checked(pair.sender.session.Publish("all", {in.begin(), in.end()}, {.copy = false}));
  Check(pair.receiver.session.Fetch("all", {out.begin(), out.end()}, {}).Wait().status());
}

// Every receive waits before the first send, and they are served and ended last to first.
void MoveKeys(LocalPair& pair, Numbers& numbers) {
  Transfers transfers;
  for (size_t i = 0; i < numbers.sent.size(); ++i) {
    transfers.receives.push_back(
        pair.receiver.session.Recv(absl::StrCat(i), One(numbers.received[i]), pair.from));
  }
  for (size_t i = numbers.sent.size(); i-- > 0;) {
    Session& session = pair.sender.session;
    transfers.sends.push_back(session.Send(absl::StrCat(i), One(numbers.sent[i]), pair.to));
    transfers.sends.push_back(session.End(absl::StrCat(i), pair.to));
  }
  transfers.Await();
}

void MoveSessions(LocalPair& pair, Numbers& numbers) {
  std::vector<Session> sessions;
  Transfers transfers;
  for (size_t i = 0; i < numbers.sent.size(); ++i) {
    sessions.push_back(Checked(pair.sender.worker.Join(absl::StrCat(i))));
    transfers.sends.push_back(sessions.back().Send("x", One(numbers.sent[i]), pair.to));
    sessions.push_back(Checked(pair.receiver.worker.Join(absl::StrCat(i))));
    transfers.receives.push_back(sessions.back().Recv("x", One(numbers.received[i]), pair.from));
  }
  transfers.Await();
}

}  // namespace

ResultRow MeasureMany(const std::string& what, int count) {
  const std::map<std::string, void (*)(LocalPair&, Numbers&)> moves = {
      {"tensors", MoveTensors}, {"keys", MoveKeys}, {"sessions", MoveSessions}};
  LocalPair pair("auto");
  Numbers numbers(count);
  const PeakMemoryGrowth growth;
  const Instant start = Now();
  moves.at(what)(pair, numbers);
  const double seconds = SecondsSince(start);
  numbers.Verify();
  return {{"seconds", seconds}, {"extra_mib", growth.mib()}};
}

void Exchange(const std::string& transport, const std::string& form, int size, int count) {
  constexpr int kInFlight = 100;  // Enough to make the cost of idle polling negligible.
  LocalPair pair(transport, [&](WorkerOptions& options) {
    if (form == "announced") options.eager_limit = 0;
    if (form == "metered" || form == "traced") WithMetrics(options);
  });
  std::optional<Trace> trace;
  if (form == "traced") trace = StartUnwrittenTrace(pair.master);
  Numbers numbers(size / static_cast<int>(sizeof(int64_t)));
  const TensorView in(numbers.sent.data(), {std::ssize(numbers.sent)});
  const TensorView out(numbers.received.data(), in.shape);
  Transfers transfers;
  for (int left = count; left > 0; left -= kInFlight) {
    for (int i = 0; i < std::min(left, kInFlight); ++i)
      transfers.receives.push_back(pair.receiver.session.Recv("x", out, pair.from));
    for (int i = 0; i < std::min(left, kInFlight); ++i)
      transfers.sends.push_back(pair.sender.session.Send("x", in, pair.to));
    transfers.Await();
  }
  numbers.Verify();
}

}  // namespace tensorferry::scenarios
