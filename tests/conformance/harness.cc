#include "tests/conformance/harness.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "absl/strings/str_replace.h"

#include "base/net/network.h"
#include "perf/common/line_socket.h"
#include "tests/fabric/remote/hosts.h"

namespace tensorferry {
namespace {

struct Role {
  size_t index;
  std::string master;
  std::string port;
};

std::optional<Role> role;  // Unset in the test's own process.

// False if the test hung up instead.
bool AwaitSignalFromTest() {
  char signal = 0;
  return AwaitInput(STDIN_FILENO, After(2 * kLongWait)) && read(STDIN_FILENO, &signal, 1) == 1;
}

std::string ThisHost() { return fabric::FirstHost().value_or("127.0.0.1"); }

bool RunsOnThisHost(size_t index) { return !fabric::FirstHost() || index % 2 == 1; }

std::unique_ptr<TestProcess> StartPeer(size_t index, const std::vector<std::string>& arguments) {
  if (RunsOnThisHost(index))
    return std::make_unique<LocalProcess>(Must(ChildProcess::Start(arguments)));
  fabric::Program peer{program_invocation_short_name, arguments};
  for (const char* name : fabric::kTestVariables) {
    if (const char* value = std::getenv(name)) peer.variables[name] = value;
  }
  return fabric::StartOnHost(1, peer);
}

}  // namespace

void PrintTo(const Mode& mode, std::ostream* out) {
  *out << (mode.is_default ? std::string(NameOf(mode.transport))
                           : absl::StrReplaceAll(mode.backend, {{"-", "_"}}))
       << (mode.encrypted ? "_encrypted" : "")
       << (mode.eager || TensorsAreOnGpu() ? "" : "_without_eager");
}

void PeerProcess::Launch(const std::string& master) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const int port = RunsOnThisHost(index_) ? ports_.emplace_back(ThisHost()).port() : 0;
  process_ = StartPeer(
      index_, {absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name()),
               "--gtest_brief=1", "peer", absl::StrCat(index_), master, absl::StrCat(port)});
  Await();
}

void PeerProcess::Signal() { process_->Poke(); }

void PeerProcess::Await() {
  if (!process_->AwaitPoke(2 * kLongWait)) throw std::runtime_error(name_ + " gave no signal");
}

void PeerProcess::Freeze() {
  process_->Raise(SIGSTOP);
  AwaitFrozen();
}

void PeerProcess::AwaitFrozen() { ASSERT_TRUE(process_->AwaitFrozen(kLongWait)); }

void PeerProcess::Resume() { process_->Raise(SIGCONT); }

void PeerProcess::Kill() { process_.reset(); }

void PeerProcess::Finish() {
  if (process_ == nullptr) return;
  Resume();
  EXPECT_EQ(process_->Finish(2 * kLongWait).status, 0) << name_ << " failed";
  process_.reset();
}

void Conformance::ReadArguments(int argc, char** argv) {
  if (argc != 5 || std::string_view(argv[1]) != "peer") return;
  role = Role{std::stoul(argv[2]), argv[3], argv[4]};
  dup2(STDERR_FILENO, STDOUT_FILENO);  // Standard input is left as the line to the test.
}

Conformance::Conformance() {
  if (!fabric::FirstHost())  // Two hosts keep their token.
    setenv("TENSORFERRY_TOKEN", GetParam().encrypted ? "a-token-for-this-test" : "",
           /*overwrite=*/1);
  master_options_.credentials = worker_options_.credentials = Credentials::FromEnvironment();
  // Two routes, on which small messages are kept until they are acknowledged.
  if (GetParam().encrypted && CheckCanListen({"::1", 0}).ok())
    worker_options_.data_interface = "127.0.0.1,::1";
  setenv("TENSORFERRY_BACKEND", GetParam().backend, /*overwrite=*/1);
  worker_options_.transport = GetParam().transport;
  worker_options_.timeout = kLongWait;
  if (IsEmulated()) master_options_.heartbeat_interval = absl::Seconds(4);
  if (!GetParam().eager) worker_options_.eager_limit = 0;
}

void Conformance::ShortenHeartbeats() {
  master_options_.heartbeat_interval = absl::Milliseconds(IsEmulated() ? 800 : 200);
  master_options_.heartbeat_misses = 10;
}

void Conformance::StartWorker(const std::string& name, const std::string& master) {
  worker_options_.name = name;
  worker_options_.master = master;
  worker_ = Must(Worker::Start(worker_options_));
  session_.emplace(Must(worker().Join("test", join_options_)));
}

PeerProcess& Conformance::AddPeer(const std::string& name, const std::function<void()>& body) {
  if (!role || role->index != peers_.size()) return peers_.emplace_back(peers_.size(), name);
  worker_options_.listen = ":" + role->port;
  StartWorker(name, role->master);
  SignalTest();
  body();
  while (!HasFailure() && AwaitSignalFromTest()) {
  }
  worker().Stop();
  CheckMemoryAfterTest();
  std::fflush(nullptr);
  _exit(HasFailure() ? 1 : 0);
}

void Conformance::Start(bool launch_peers) {
  if (role) _exit(2);  // Its AddPeer was never reached.
  // Workers keep calling a master that has stopped, and must not reach another test's.
  master_options_.listen = master_port_.emplace(ThisHost()).address();
  master_ = Must(Master::Start(master_options_));
  StartWorker(kA, master().address());
  if (!launch_peers) return;
  for (PeerProcess& peer : peers_) peer.Launch(master().address());
  ASSERT_TRUE(Eventually([&] { return session().Members().size() > peers_.size(); }));
}

void Conformance::TearDown() {
  if (role) return;
  for (PeerProcess& peer : peers_) HasFailure() ? peer.Kill() : peer.Finish();
  CheckMemoryAfterTest();
  if (fabric::FirstHost() && peers_.empty() && !IsSkipped())
    GTEST_SKIP() << "it has one process, so it ran on the first host alone";
}

void Conformance::SignalTest() { send(STDIN_FILENO, "!", 1, MSG_NOSIGNAL); }

void Conformance::AwaitTest() {
  if (!AwaitSignalFromTest()) throw std::runtime_error("the test gave no signal");
}

absl::Status Conformance::SendPattern(const std::string& name, size_t size, uint64_t seed,
                                      const SendOptions& options) {
  const Data data = Pattern(size, seed);
  return session().Send(name, View(data), options).Wait();
}

void Conformance::ExpectPattern(const std::string& name, size_t size, uint64_t seed,
                                const RecvOptions& options) {
  ASSERT_OK_AND_ASSIGN(const Message message, session().Recv(name, options).Wait());
  EXPECT_TRUE(BytesOf(message.tensor) == Pattern(size, seed)) << name << " is not pattern " << seed;
}

void Conformance::Sync(const std::string& peer) {
  const Future<void> sent = session().Send("sync", TensorGroup(), {.to = peer});
  EXPECT_OK(session().Recv("sync", {.source = peer}).Wait());
  EXPECT_OK(sent.Wait());
}

TrappedMemory::TrappedMemory(size_t size, size_t trap_offset)
    : data_(static_cast<uint8_t*>(
          mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
      size_(size) {
  SetTrap(data_, trap_offset);
}

TrappedMemory::~TrappedMemory() { munmap(data_, size_); }

std::vector<Mode> Modes() {
  std::vector<Mode> modes;
  const auto add = [&](const char* backend, Transport kind) {
    if ((kind == Transport::kRdma) != (std::getenv("TENSORFERRY_TEST_RDMA") != nullptr)) return;
    const bool is_default = std::ranges::count(modes, kind, &Mode::transport) == 0;
    const bool eager = !TensorsAreOnGpu();  // GPU memory never is.
    modes.push_back({kind, eager, backend, is_default});
    if (!is_default) return;
    if (eager) modes.push_back({kind, false, backend, is_default});
    if (kind == Transport::kTcp)
      modes.push_back({kind, eager, backend, is_default, /*encrypted=*/true});
  };
#define FERRY_BACKEND(name, kind, factory) add(name, Transport::kind);
#include "dataplane/backends/list.inc"
#undef FERRY_BACKEND
  return modes;
}

INSTANTIATE_TEST_SUITE_P(Over, Conformance, testing::ValuesIn(Modes()),
                         testing::PrintToStringParamName());

}  // namespace tensorferry

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  tensorferry::Conformance::ReadArguments(argc, argv);
  return RUN_ALL_TESTS();
}
