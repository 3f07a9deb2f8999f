#include "base/config/launch.h"

#include "absl/strings/str_split.h"

#include "tests/support/log_capture.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

Launch Launched(const std::string& assignments) {
  Launch::Environment variables;
  for (absl::string_view each : absl::StrSplit(assignments, ' '))
    variables.insert(absl::StrSplit(each, '='));
  return Must(Launch::Read(variables)).value();
}

std::string Describe(const std::string& assignments) {
  const Launch launch = Launched(assignments);
  return absl::StrCat(launch.rank(), " ", launch.local_rank().value_or(-1), " ",
                      Must(launch.FirstRank("run-12-12.pods.team.svc")).ToString());
}

TEST(Launch, FindsRankZeroUnderEachLauncher) {
  EXPECT_EQ(Describe("SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[03-05,9]-ib,login"),
            "9 1 gpu03-ib:7420");
  EXPECT_EQ(Describe("SLURM_PROCID=0 SLURM_JOB_NODELIST=a1,b[2-3]"), "0 0 a1:7420");
  EXPECT_EQ(Describe("SLURM_PROCID=1 RANK=5 LOCAL_RANK=3 MASTER_ADDR=head MASTER_PORT=7420"),
            "5 3 head:7421");
  EXPECT_EQ(
      Describe("SLURM_STEP_NODELIST=r2n4 SLURM_JOB_NODELIST=r[1-2]n[4,6] OMPI_COMM_WORLD_RANK=2"),
      "2 -1 r1n4:7420");
  EXPECT_EQ(Describe("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head"),
            "1 1 127.0.0.1:7420");
  EXPECT_EQ(Describe("JOB_COMPLETION_INDEX=12 TENSORFERRY_LAUNCH_PORT=9"),
            "12 0 run-12-0.pods.team.svc:9");
  EXPECT_EQ(Describe("PMI_RANK=3 MPI_LOCALRANKID=1 SLURM_PROCID=0 MASTER_ADDR=h"), "3 1 h:7420");
  EXPECT_EQ(Describe("PMI_RANK=3 SLURM_PROCID=3 SLURM_LOCALID=2 MASTER_ADDR=h"), "3 2 h:7420");
  EXPECT_FALSE(Must(Launch::Read({{"WORLD_SIZE", "2"}})).has_value());
}

TEST(Launch, InfersAMissingLocalRankOnlyIfThereIsOneAnswer) {
  const std::map<std::string, std::optional<int>> cases = {
      {"MASTER_ADDR=head", std::nullopt},
      {"LOCAL_WORLD_SIZE=1", 0},
      {"LOCAL_WORLD_SIZE=4", std::nullopt},
      {"LOCAL_WORLD_SIZE=8", 5},
      {"MASTER_ADDR=localhost", 5},
      {"MASTER_ADDR=127.0.0.1", 5},
      {"MASTER_ADDR=localhost LOCAL_WORLD_SIZE=4", std::nullopt},
      {"SLURM_PROCID=5 SLURM_LOCALID=1", 1},
      {"SLURM_PROCID=5 SLURM_LOCALID=1 LOCAL_RANK=2", 2},
      {"SLURM_PROCID=5 SLURM_LOCALID=first", std::nullopt},
      {"SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_NNODES=2", std::nullopt},
      {"SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NNODES=1", 5},
      {"OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1 SLURM_PROCID=5 SLURM_LOCALID=0", 1},
      {"PMI_RANK=5 MPI_LOCALRANKID=3", 3},
      {"JOB_COMPLETION_INDEX=5", 0},
      {"JOB_COMPLETION_INDEX=1", std::nullopt},
  };
  for (const auto& [more, expected] : cases) {
    EXPECT_EQ(Launched("RANK=5 WORLD_SIZE=8 " + more).local_rank(), expected) << more;
  }
  EXPECT_EQ(Launched("RANK=0").local_rank(), 0);
  EXPECT_EQ(Launched("RANK=0 WORLD_SIZE=1").local_rank(), 0);
  EXPECT_EQ(Launched("RANK=0 WORLD_SIZE=8").local_rank(), std::nullopt);
}

TEST(Launch, ABatchScriptIsAloneAndAStepHasItsOwnSize) {
  const std::string job = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8";
  EXPECT_EQ(Launched(job).world_size(), 1);
  EXPECT_EQ(Launched(job + " SLURM_STEP_NODELIST=a SLURM_STEP_NUM_TASKS=2").world_size(), 2);
}

TEST(Launch, OpensItsMasterToOtherHostsOnlyWithAGuard) {
  const Launch launch = Launched("RANK=1 WORLD_SIZE=2 MASTER_ADDR=10.1.2.3");
  EXPECT_FALSE(launch.PlaceMaster({}, /*insecure=*/false).ok());
  const Launch::OwnMaster master = Must(launch.PlaceMaster({.token = "t"}, /*insecure=*/false));
  EXPECT_EQ(master.address, "10.1.2.3:7420");
  EXPECT_EQ(master.listen, "0.0.0.0:7420");
}

TEST(Launch, LocalhostIsOpenedOnlyIfTheRanksSpanHosts) {
  const std::string first = "RANK=0 WORLD_SIZE=4 MASTER_ADDR=localhost";
  const auto listen = [](const std::string& assignments) {
    return Must(Launched(assignments).PlaceMaster({.token = "t"}, /*insecure=*/false)).listen;
  };
  EXPECT_THAT(listen(first + " LOCAL_WORLD_SIZE=2"), testing::AnyOf("0.0.0.0:7420", "[::]:7420"));
  EXPECT_THAT(Launched(first + " LOCAL_WORLD_SIZE=2").PlaceMaster({}, /*insecure=*/false),
              Fails(kInvalidArgument, "several hosts"));

  LogCapture log;
  EXPECT_EQ(listen(first + " LOCAL_WORLD_SIZE=4"), "127.0.0.1:7420");
  EXPECT_EQ(log.text(), "");
  EXPECT_EQ(listen(first), "127.0.0.1:7420");
  EXPECT_THAT(log.text(), testing::HasSubstr("ranks on other hosts cannot reach the master"));
}

TEST(Launch, PodOpensLocalhostOnlyWithCredentials) {
  const std::string pod = "RANK=0 WORLD_SIZE=4 MASTER_ADDR=localhost KUBERNETES_SERVICE_HOST=k";
  EXPECT_THAT(Must(Launched(pod).PlaceMaster({.token = "t"}, /*insecure=*/false)).listen,
              testing::AnyOf("0.0.0.0:7420", "[::]:7420"));
  EXPECT_EQ(Must(Launched(pod).PlaceMaster({}, /*insecure=*/true)).listen, "127.0.0.1:7420");
}

}  // namespace
}  // namespace tensorferry
