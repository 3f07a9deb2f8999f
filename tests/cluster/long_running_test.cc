// What a worker forgets, so that its memory stays bounded.

#include "base/limits.h"
#include "runtime/rendezvous/aborted_steps.h"
#include "tensorferry/errors.h"
#include "tests/cluster/local_cluster.h"

namespace tensorferry {
namespace {

using LongRunning = LocalCluster;

absl::Status ReceiveNow(Session& session, const std::string& name, const std::string& source) {
  return session.Recv(name, {.source = source, .timeout = absl::ZeroDuration()}).Wait().status();
}

TEST_F(LongRunning, OldestEndedNamesAreForgottenUnlessAMessageComesBeforeTheEnd) {
  auto [a, b, from, to] = StartPair();
  const Data data = Pattern(9, 1);
  ASSERT_OK(from.Send("unread", View(data), {.to = "b/0"}).Wait());
  ASSERT_OK(from.End("unread", {.to = "b/0"}).Wait());
  const Future<Message> waiting = to.Recv("0", {.source = "a/0"});
  std::vector<Future<void>> ends(kEndedNamesKept + 1);
  for (size_t i = 0; i < ends.size(); ++i) ends[i] = from.End(absl::StrCat(i), {.to = "b/0"});
  for (const Future<void>& end : ends) ASSERT_OK(end.Wait());

  EXPECT_TRUE(IsEndOfStream(waiting.Wait().status()));
  EXPECT_TRUE(
      Eventually([&, &to = to] { return absl::IsDeadlineExceeded(ReceiveNow(to, "0", "a/0")); }));
  EXPECT_TRUE(IsEndOfStream(ReceiveNow(to, "1", "a/0")));
  EXPECT_THAT(from.Send("1", View(data), {.to = "b/0"}).Wait(), Fails(kFailedPrecondition));
  EXPECT_OK(from.Send("0", View(data), {.to = "b/0"}).Wait());
  EXPECT_OK(ReceiveNow(to, "0", "a/0"));
  EXPECT_OK(ReceiveNow(to, "unread", "a/0"));
  EXPECT_TRUE(IsEndOfStream(ReceiveNow(to, "unread", "a/0")));
}

TEST_F(LongRunning, OldestDepartedPeersAreForgottenUnlessTheirMessagesAreUnreceived) {
  Worker worker = StartWorker("a/0");
  Session session = Must(worker.Join("s"));
  const Data data = Pattern(9, 1);
  for (const char* name : {"b/0", "b/1"}) {
    Worker peer = StartWorker(name);
    Session joined = Must(peer.Join("s"));
    ASSERT_OK(joined.Send("x", View(data), {.to = "a/0"}).Wait());
    ASSERT_OK(joined.End("x", {.to = "a/0"}).Wait());
  }
  ASSERT_TRUE(Eventually([&] { return session.Members().size() == 1; }));
  const Future<Message> taken = session.Recv("x", {.source = "b/0"});
  ASSERT_OK(taken.Wait());
  EXPECT_THAT(ReceiveNow(session, "y", "b/0"), Fails(kUnavailable, "left"));
  const Future<Message> awaited = session.Recv("z", {.source = "c/0"});

  // Names that never join take the same room as those that have left.
  for (size_t i = 0; i < 2 * kDepartedPeersKept; ++i)
    ASSERT_THAT(ReceiveNow(session, "y", absl::StrCat("d/", i)), Fails(kDeadlineExceeded));
  EXPECT_THAT(ReceiveNow(session, "y", "b/0"), Fails(kDeadlineExceeded, "has not joined"));
  EXPECT_THAT(session.Unreceive(taken), Fails(kFailedPrecondition, "long ago"));
  EXPECT_OK(ReceiveNow(session, "x", "b/1"));
  EXPECT_TRUE(IsEndOfStream(ReceiveNow(session, "x", "b/1")));
  Worker late = StartWorker("c/0");
  Session joined = Must(late.Join("s"));
  EXPECT_OK(joined.Send("z", View(data), {.to = "a/0"}).Wait());
  EXPECT_OK(awaited.Wait());
}

TEST(AbortedSteps, KeepsTheEntriesThatWereAddedToLast) {
  AbortedSteps steps;
  const absl::Status over = absl::AbortedError("over");
  steps.Add(-10, over);
  for (int64_t i = 0; std::cmp_less(i, kEndedNamesKept); ++i) {
    steps.Add(2 * i, over);
    if (i == 5) steps.Add(-9, over);
  }
  EXPECT_EQ(steps.run_count(), kEndedNamesKept);
  EXPECT_OK(steps.Find(0));
  EXPECT_THAT(steps.Find(2), Fails(kAborted));
  EXPECT_THAT(steps.Find(-10), Fails(kAborted));
}

}  // namespace
}  // namespace tensorferry
