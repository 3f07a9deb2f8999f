// What `encrypt` allows and refuses. tests/command/tcp looks at the packets.

#include "tests/cluster/local_cluster.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

class Encryption : public LocalCluster {
 protected:
  Encryption() { RestartMaster(); }

  const ScopedVariable token_{"TENSORFERRY_TOKEN", "a-token-for-this-test"};
};

TEST_F(Encryption, PathSaysWhetherTensorsAreEncrypted) {
  const auto is_encrypted = [&](Transport transport, std::optional<bool> a, std::optional<bool> b) {
    TwoWorkers pair = StartPair({.transport = transport, .encrypt = a}, {.encrypt = b});
    ExpectTransfer(pair.from, "b/0", pair.to, kLarge);
    const bool encrypted = Must(pair.from.PathTo("b/0")).encrypted;
    EXPECT_EQ(Must(pair.to.PathTo("a/0")).encrypted, encrypted);
    EXPECT_EQ(Must(Connect().Describe()).workers.at(0).links.at(0).path.encrypted, encrypted);
    return encrypted;
  };
  EXPECT_TRUE(is_encrypted(Transport::kTcp, std::nullopt, std::nullopt));
  EXPECT_TRUE(is_encrypted(Transport::kTcp, false, true));
  EXPECT_FALSE(is_encrypted(Transport::kTcp, false, false));
  EXPECT_FALSE(is_encrypted(Transport::kShm, true, true));
}

TEST_F(Encryption, OnRefusesWhatTravelsInClear) {
  EXPECT_THAT(TryWorker("a/0", {.transport = Transport::kRdma, .encrypt = true}),
              Fails(kFailedPrecondition, "rdma: encrypt is on"));
  const ScopedVariable backend("TENSORFERRY_BACKEND", "ucx-tcp");
  EXPECT_THAT(TryWorker("a/0", {.transport = Transport::kTcp, .encrypt = true}),
              Fails(kFailedPrecondition, "tcp: encrypt is on"));
  TwoWorkers pair = StartPair({.transport = Transport::kTcp});
  EXPECT_FALSE(Must(pair.from.PathTo("b/0")).encrypted);
}

TEST_F(Encryption, OnNeedsCredentials) {
  EXPECT_THAT(TryWorker("a/0", {.credentials = {}, .encrypt = true}),
              Fails(kInvalidArgument, "encrypt needs a token"));
}

TEST_F(Encryption, NoLinkFallsBackToUcxsTcp) {
  Worker a = StartWorker("a/0", {.transport = Transport::kTcp});
  const ScopedVariable backend("TENSORFERRY_BACKEND", "ucx-tcp");
  Worker b = StartWorker("b/0");
  Session from = Must(a.Join("s"));
  const Session to = Must(b.Join("s"));
  EXPECT_THAT(from.PathTo("b/0"), Fails(kFailedPrecondition, "TENSORFERRY_BACKEND"));
}

}  // namespace
}  // namespace tensorferry
