#include "tests/fabric/remote/hosts.h"

#include <csignal>
#include <cstdio>

#include "absl/strings/str_cat.h"

#include "base/net/network.h"
#include "perf/common/checked.h"

namespace tensorferry::fabric {
namespace {

constexpr absl::Duration kCallLimit = absl::Seconds(60);

// This process's worker. Once that is gone, the hosts kill what it has started.
struct Caller {
  Worker worker = Checked(Worker::Start(
      CallOptionsOf(absl::StrCat("caller-", absl::Hex(RandomId()), "/0"), getenv(kHostsVariable))));
  Session session = Checked(worker.Join(kHostsSession));
  std::array<bool, 2> greeted = {};
};

class RemoteProcess : public TestProcess {
 public:
  RemoteProcess(int host, const Program& program)
      : host_(host), id_(CallHost(host, {{"call", "start"}, {"program", program}})) {}

  ~RemoteProcess() override {
    if (finished_) return;
    try {
      RemoteProcess::Raise(SIGKILL);  // Before it can see its input close.
      RemoteProcess::Finish(absl::ZeroDuration());
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\n", error.what());
    }
  }

  void Poke() override { Call({{"call", "poke"}}); }
  bool AwaitPoke(absl::Duration limit) override { return Call({{"call", "await"}}, limit); }
  void Raise(int signal) override { Call({{"call", "raise"}, {"signal", signal}}); }
  bool AwaitFrozen(absl::Duration limit) override { return Call({{"call", "frozen"}}, limit); }
  Ending Finish(absl::Duration limit) override {
    finished_ = true;
    const Json ending = Call({{"call", "finish"}}, limit);
    return {ending.at("status"), ending.at("output")};
  }

 private:
  Json Call(Json request, absl::Duration takes = absl::ZeroDuration()) const {
    request["process"] = id_;
    return CallHost(host_, request, takes);
  }

  const int host_;
  const int id_;
  bool finished_ = false;
};

}  // namespace

std::optional<std::string> FirstHost() {
  const char* master = getenv(kHostsVariable);
  if (master == nullptr) return std::nullopt;
  return Checked(HostPort::Parse(master, 0)).host;
}

std::string HostWorker(int host) { return absl::StrCat("host/", host); }

WorkerOptions CallOptionsOf(std::string name, std::string master) {
  return {.name = std::move(name),
          .master = std::move(master),
          .transport = Transport::kTcp,
          .timeout = kCallLimit,
          .gpu = {.devices = std::vector<int>()},
          .insecure = false,
          .encrypt = true};
}

void SendJson(Session& session, const std::string& to, const Json& value) {
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  const TensorView view(text.data(), DType::kUInt8, {std::ssize(text)});
  Check(session.Send("json", view, {.to = to, .timeout = kCallLimit}).Wait());
}

Future<Message> ReceiveJson(Session& session, const std::string& source, absl::Duration limit) {
  return session.Recv("json", {.source = source, .timeout = limit});
}

Json JsonOf(const Future<Message>& received) {
  const Tensor text = Checked(received.Wait()).tensor;
  return Json::parse(std::string_view(text.data<char>(), text.view().byte_size()));
}

Json CallHost(int host, const Json& request, absl::Duration takes) {
  static Caller caller;
  const std::string server = HostWorker(host);
  if (!std::exchange(caller.greeted.at(host), true))
    Check(caller.session.Send("hello", TensorGroup(), {.to = server}).Wait());
  Json timed = request;
  timed["seconds"] = absl::ToDoubleSeconds(takes);
  SendJson(caller.session, server, timed);
  const Json reply = JsonOf(ReceiveJson(caller.session, server, takes + kCallLimit));
  std::fputs(reply.value("printed", "").c_str(), stderr);
  if (reply.contains("error")) Check(absl::UnknownError(reply.value("error", "")));
  return reply.at("result");
}

std::unique_ptr<TestProcess> StartOnHost(int host, const Program& program) {
  return std::make_unique<RemoteProcess>(host, program);
}

}  // namespace tensorferry::fabric
