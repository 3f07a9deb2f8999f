#include "dataplane/transport/path_choice.h"

#include "dataplane/backends/ucx/backend.h"
#include "tests/support/matchers.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

using testing::HasSubstr;

class PathChoice : public testing::Test {
 protected:
  v1::LinkHello Hello(const char* name) const {
    v1::LinkHello hello;
    hello.set_name(name);
    transports_.Describe(hello);
    SetUcx(hello, {{1, 22}, 4096});
    return hello;
  }

  static void SetUcx(v1::LinkHello& hello, const UcxBackend::Description& ucx) {
    for (v1::BackendHello& backend : *hello.mutable_backends())
      backend.set_description(&ucx, sizeof(ucx));
  }

  std::string WhyNot(Transport transport) const {
    for (const Candidate& candidate : RankBackends(transports_, a_, b_)) {
      if (candidate.entry->kind == transport) return candidate.ruled_out;
    }
    return "it is not ranked";
  }

  const ScopedVariable backend_{"TENSORFERRY_BACKEND", "ucx-tcp"};
  ProgressEngine engine_;
  const Transports transports_ =
      Must(Transports::Open(engine_, Transport::kAuto, {{Must(RouteTo("127.0.0.1"))}}));
  v1::LinkHello a_ = Hello("a");
  v1::LinkHello b_ = Hello("b");
};

TEST_F(PathChoice, SharedMemoryNeedsOneHostAndItsNamespaces) {
  EXPECT_EQ(WhyNot(Transport::kShm), "");
  b_.mutable_host()->set_user(a_.host().user() + 1);
  EXPECT_THAT(WhyNot(Transport::kShm), HasSubstr("users"));
  b_.mutable_host()->set_network_namespace(1);
  EXPECT_THAT(WhyNot(Transport::kShm), HasSubstr("network namespaces"));
  b_.mutable_host()->set_pid_namespace(1);
  EXPECT_THAT(WhyNot(Transport::kShm), HasSubstr("PID namespaces"));
  b_.mutable_host()->set_ipc_namespace(1);
  EXPECT_THAT(WhyNot(Transport::kShm), HasSubstr("IPC namespaces"));
  b_.mutable_host()->set_boot_id("other");
  EXPECT_THAT(WhyNot(Transport::kShm), HasSubstr("different hosts"));
  EXPECT_EQ(WhyNot(Transport::kTcp), "");
}

TEST_F(PathChoice, SegmentSizesMustAgree) {
  SetUcx(b_, {{1, 22}, 8192});
  EXPECT_THAT(WhyNot(Transport::kTcp), HasSubstr("8192"));
}

TEST_F(PathChoice, VersionsThatDoNotMixAreRefusedByName) {
  SetUcx(b_, {{1, 20}, 4096});
  EXPECT_EQ(WhyNot(Transport::kTcp), "");
  EXPECT_THAT(WhyNot(Transport::kShm), HasSubstr("UCX 1.20"));
  SetUcx(b_, {{1, 13}, 4096});
  EXPECT_THAT(WhyNot(Transport::kTcp),
              testing::ContainsRegex("a has UCX 1.22 and b has UCX 1.13.*use the same UCX"));
  b_.set_protocol_version(9);
  EXPECT_THAT(CheckSameProtocol(a_, b_), Fails(kFailedPrecondition, "b speaks 9"));
}

TEST_F(PathChoice, SocketsJoinAnyVersionsOfUcx) {
  const ScopedVariable backend("TENSORFERRY_BACKEND", "");
  const Transports sockets =
      Must(Transports::Open(engine_, Transport::kTcp, {{Must(RouteTo("127.0.0.1"))}}));
  for (const auto& [hello, minor] : {std::pair(&a_, 13U), std::pair(&b_, 22U)}) {
    hello->clear_backends();
    sockets.Describe(*hello);
    SetUcx(*hello, {{1, minor}, 4096});
  }
  EXPECT_EQ(RankBackends(sockets, a_, b_).back().ruled_out, "");
}

TEST_F(PathChoice, BackEndThatThePeerLacksIsRuledOut) {
  b_.mutable_backends(0)->set_name("another");
  EXPECT_THAT(WhyNot(Transport::kShm), HasSubstr("on b, it has another back end"));
}

TEST_F(PathChoice, VariableChoosesAmongBackEndsOfOneKind) {
  const RegisteredBackend& tcp = RegisteredBackends().back();
  const RegisteredBackend two[] = {{"first", tcp.kind, tcp.factory},
                                   {"second", tcp.kind, tcp.factory}};
  const auto open = [&](const char* name) {
    const ScopedVariable variable("TENSORFERRY_BACKEND", name);
    return Transports::Open(engine_, Transport::kAuto, {{Must(RouteTo("127.0.0.1"))}}, two);
  };
  EXPECT_EQ(Must(open("")).entries().back().name, "first");
  EXPECT_EQ(Must(open("second")).entries().at(0).name, "second");
  EXPECT_THAT(open("third").status(), Fails(kInvalidArgument, "third names no back end"));
}

TEST_F(PathChoice, GpuPathFollowsTheCapabilities) {
  const auto gpu_path = [&](const Capabilities& capabilities) {
    return WithGpuPath({Transport::kTcp}, "any", capabilities, a_, b_).gpu;
  };
  EXPECT_EQ(gpu_path({.same_host = true}), GpuPath::kNone);
  a_.set_has_gpu(true);
  EXPECT_EQ(gpu_path({.same_host = true}), GpuPath::kStaged);
  b_.set_has_gpu(true);
  EXPECT_EQ(gpu_path({.same_host = true, .remote_reads = true}), GpuPath::kCudaIpc);
  EXPECT_EQ(gpu_path({}), GpuPath::kStaged);
  EXPECT_EQ(gpu_path({.remote_reads = true}), GpuPath::kGpuDirect);
  EXPECT_EQ(gpu_path({.remote_reads = true, .why_no_gpudirect = "no driver"}), GpuPath::kStaged);
}

TEST(RemarkOnInterface, NamesAFasterOneLeftUnused) {
  const std::vector<NetworkInterface> all = {
      {"lo", "", 0}, {"eth0", "", 1000}, {"ib0", "", 100'000}};
  EXPECT_THAT(RemarkOnInterface(all[1], all), HasSubstr("ib0 (100000 Mbit/s) is faster than eth0"));
  EXPECT_EQ(RemarkOnInterface(all[2], all), "");
  EXPECT_EQ(RemarkOnInterface(all[0], all), "");
}

}  // namespace
}  // namespace tensorferry
