#include "dataplane/transport/path_choice.h"

#include "dataplane/transport/transports.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

using testing::HasSubstr;

class PathChoice : public testing::Test {
 protected:
  static v1::LinkHello Hello(const char* name) {
    v1::LinkHello hello;
    hello.set_name(name);
    hello.set_ucx_major(1);
    hello.set_ucx_minor(22);
    *hello.mutable_host() = ThisHost();
    for (v1::Transport transport : {v1::TRANSPORT_SHM, v1::TRANSPORT_TCP}) {
      hello.add_transports()->set_transport(transport);
    }
    return hello;
  }

  std::string WhyNot(Transport transport) const {
    for (const Candidate& candidate : RankTransports(a_, b_)) {
      if (candidate.transport == transport) return candidate.ruled_out;
    }
    return "it is not ranked";
  }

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
  b_.mutable_transports(1)->set_segment_size(8192);
  EXPECT_THAT(WhyNot(Transport::kTcp), HasSubstr("8192"));
}

TEST_F(PathChoice, VersionsThatDoNotMixAreRefusedByName) {
  b_.set_ucx_minor(20);
  EXPECT_OK(CheckCompatible(a_, b_));
  EXPECT_THAT(WhyNot(Transport::kShm), HasSubstr("UCX 1.20"));
  b_.set_ucx_minor(13);
  EXPECT_THAT(CheckCompatible(a_, b_),
              Fails(kFailedPrecondition, "a has UCX 1.22", "b has UCX 1.13"));
  b_.set_protocol_version(9);
  EXPECT_THAT(CheckCompatible(a_, b_), Fails(kFailedPrecondition, "b speaks 9"));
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
